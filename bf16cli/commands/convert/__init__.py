"""`convert`: writes the cast of a tensor or a checkpoint."""
