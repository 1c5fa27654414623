"""NumPy models of a GPU's arithmetic, and of kernels that are built on it.

They use nothing of the product, so that they can serve as its oracle.
"""
