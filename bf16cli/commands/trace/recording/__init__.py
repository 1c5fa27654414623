"""Records the error that each op of a narrow run makes."""
