"""`op` and `eval`: our own computation against the reference."""
