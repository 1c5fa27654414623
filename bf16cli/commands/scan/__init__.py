"""`scan` and `convert`: what a cast does to stored tensors."""
