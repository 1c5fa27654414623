"""Formats, and exact rounding into them. The scalar modules load without NumPy."""
