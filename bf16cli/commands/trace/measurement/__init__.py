"""Runs one call of a model in f32 and in a narrow format, and compares the outputs."""
