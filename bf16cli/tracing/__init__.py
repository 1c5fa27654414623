"""Attributes the error at a model's output to its ops. Only this package runs PyTorch."""
