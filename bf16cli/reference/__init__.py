"""What the right answer is, for a formula, a matmul, an attention or a given tensor."""
