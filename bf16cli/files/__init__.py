"""Readers and writers, all behind one Tensor type."""
