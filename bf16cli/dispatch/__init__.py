"""Runs PyTorch code under the dispatcher. No other package uses PyTorch's private names.

Start at `run_with_shadows` in `shadow_run.py`. It runs any callable, and repeats each of its ops in
a wide format. For more control, make a `RepeatableCall` and give its `run` one of three modes:

- `NarrowRun` runs the call as it is.
- `WideRun` runs it in a wide format, even where its code asks for a narrow one.
- `ShadowRun` runs it as it is, keeps the shadows, and tells a `ShadowListener` of each op.

`ShadowOnlyRun` computes nothing but the shadows. `match` runs its reference under two kinds of it:
`SurveyedRun`, which lists the ops, and `NoisyRun`, which gives them random rounding errors.

The terms that the package uses:

- narrow format: bf16 or f16. A wide format is f32 or f64. Beside f64, f32 is widened too.
- shadow: the value that a tensor would have if the run so far had been in the wide format.
- snapshot: the saved state of a call, which is restored after each run.
- gap: an op that cannot be repeated in the wide format, so that its results have no shadow.
"""
