"""`check` and `compare`: someone else's output against what it should be."""
