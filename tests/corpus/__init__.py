"""Correct and faulty kernels, made from a seed. Each module has `trials(seed)`."""

MODULES = ("correct", "recorded", "faulty", "baselines", "contractions", "models", "slight")
