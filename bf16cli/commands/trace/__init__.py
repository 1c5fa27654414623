"""`trace`: which op of a PyTorch model is to blame for the error at its output.

`run.py` has the main flow for one call of a model. Its stages are the subfolders:

- `measurement/` runs the call in f32 and in the narrow format, and compares the outputs.
- `recording/` runs it with shadows (see `bf16cli.dispatch`), and keeps a tape of each op's error.
- `attribution/` shares the output's error out among the ops, and finds the cause and a remedy.
- `script/` runs a user's script, and applies that flow to each of its model calls.

The terms that the package uses:

- site: something that can be blamed, which is one call of an op or the cast of one tensor.
- local error: an op's result, less what the op gives in f32 on the same arguments.
- accumulated error: the relative error of a result against its shadow. It includes earlier errors.
- gradient: how much of the output's error a change of 1 in an element would account for.
- share: a site's part of the output's error. The shares should add up to 1.
- error in roundings: an error as a multiple of what one rounding of the output would cause.
"""
