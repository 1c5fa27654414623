"""`scan`: what a cast would do to stored tensors. Start reading at run.py."""
