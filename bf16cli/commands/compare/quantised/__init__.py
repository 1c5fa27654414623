"""Judges a quantised checkpoint against its original. judge.py has the main flow."""
