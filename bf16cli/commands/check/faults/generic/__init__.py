"""The fault models that need only the reference values, and so apply to any output."""
