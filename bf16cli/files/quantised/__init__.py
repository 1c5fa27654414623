"""Checkpoints whose stored values are no weights until a scale is applied."""
