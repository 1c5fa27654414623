"""Pairs the outputs of the two sides by their inputs. Start at `calls.py`."""
