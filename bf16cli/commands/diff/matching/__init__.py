"""Finds the twin of each tensor, and the place where the sides part. Start at `matcher.py`."""
