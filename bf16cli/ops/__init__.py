"""The catalogue of ops, which loads without NumPy, and the evaluator that runs its formulas."""
