"""`diff`: whether two implementations of a model differ by rounding or by a bug, and from where.

`run.py` has the main flow. Its stages are the subfolders:

- `recording/` runs each side with shadows (see `bf16cli.dispatch`), and keeps what `recorded.py`
  describes. Only it needs PyTorch.
- `pairing/` finds which values of the two sides' outputs answer the same question.
- `matching/` finds each tensor on the other side by its values, and so the place where they part.

Between the last two, `gaps.py` measures the paired outputs, which mostly settles the verdict. If
they agree, `unpaired.py` and `afterwards.py` look at all that is no pair of outputs, and
`coverage.py` lists what was not compared.

The terms that the package uses:

- side: A, which is the reference, or B.
- node: one tensor of a side's run, with the op that made it and the nodes that it was made from.
- table: a node that does not depend on the input, such as the cosines of a rotary embedding.
- constant: a buffer or a number in the code, from which tables are made.
- fingerprint: a few numbers for a row of a shadow, which are near each other if the rows are.
- twin: the node of the other side that has a node's rows.
- noise: the relative error of a tensor against its shadow.
- coarse: after a step that cannot be run in f32, so that its shadow has rounding in it.
- suspect: a node that has no twin, and that no later node with a twin vouches for.
"""
