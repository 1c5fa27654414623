"""Runs one side with shadows, and keeps a graph of its tensors. Start at `recorder.py`."""
