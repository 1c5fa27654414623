"""The fault models of a matmul and of an attention."""
