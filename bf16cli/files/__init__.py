"""Readers and writers, all behind one Tensor type. readers.py and outputs.py list them."""
