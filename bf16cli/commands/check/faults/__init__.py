"""Names the cause of an output's errors, by trying models of the faults that kernels have.

A fault model is a function that predicts the output of a kernel with one fault. `table.py` chooses
the models that apply to a reference, and `diagnose.py` tests their predictions against the output.
"""
