"""`encode`, `decode`, `round` and `limits`: single numbers, and what a format can hold."""
