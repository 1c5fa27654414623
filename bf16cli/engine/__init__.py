"""Cuts paired inputs into batches, and computes on them in parallel."""
