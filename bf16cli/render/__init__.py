"""Turns records into screens, JSON and plots."""
