"""Sound and faulty kernels, made from a seed. Each module has `trials(seed)`."""

MODULES = ("sound", "recorded", "faulty", "baselines", "contractions", "models", "slight")
