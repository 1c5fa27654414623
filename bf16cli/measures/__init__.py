"""Typed tallies of errors on plain arrays, which merge in order."""
