"""What the right answer is, for a formula, a matmul, an attention or a given tensor.

There are two interfaces. A `Computation` (computation.py) is an op on its inputs, and bind.py makes
one. A `Reference` (base.py) is the right values with their error bound. They are implemented in:

- formula/, for an op of the catalogue or a user's formula.
- contraction_computation.py and contraction.py, for a contraction: a matmul or an attention. The
  arithmetic is in matmul.py and attention.py, and what those share is in blocked.py.
- tensor.py and baseline.py for `compare`, and measured.py for `match`. These are references only.
"""
