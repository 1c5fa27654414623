"""Attributes the error at a model's output to its ops. Only this package runs PyTorch.

`explain.py` goes through the steps. The words that the package uses:

- narrow: bf16 or f16. Wide is f32.
- site: something that can be blamed, which is one call of an op or the cast of one tensor.
- shadow: the value that a tensor of the narrow run would have in f32.
- own error: an op's result, less what the op gives in f32 on the same arguments.
- drift: the relative error of a result against its shadow, with all earlier errors in it.
- slope: the share of the output's error that a change of 1 in an element would have.
- share: a site's part of the output's error. The shares should add up to 1.
- harm: a module's part of the output's error, counted in roundings of the output.
"""
