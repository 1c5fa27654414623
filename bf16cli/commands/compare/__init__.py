"""`compare`: a tensor or a checkpoint against a given one. It judges by the rule of `check`."""
