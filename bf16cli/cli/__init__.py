"""Parses arguments, calls the API, and prints. Only this package owns the process."""
