"""A command-line inspector for bfloat16 numerics."""

__version__ = "0.1.0"
