"""`trace` in a scaled or integer format: what casting a model's weights does to its output.

`run.py` has the main flow. Only the weights change, and perhaps their layers' inputs, so no op
needs a shadow: PyTorch's own backward pass shares out the error.
"""
