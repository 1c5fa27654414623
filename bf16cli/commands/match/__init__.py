"""`match`: any kernel, with its gradients, against a reference that is plain PyTorch.

Start at `run.py`, which takes these steps:

1. `expectation.py` runs the reference in f64, for the exact results. Later it runs it again with
   random rounding errors, to see how far off a correct kernel can be: the noise. Each such run goes
   through `runner.py`.
2. `calling.py` calls the kernel, as it does the reference, and `pairing.py` pairs their results.
3. `rule.py` holds each result's errors (`errors.py`) to the noise: one by one, in groups
   (`groups.py`) and for a pattern (`patterns.py`).
4. `outputs.py` passes each result to the judge of `check`, for its figures and known mistakes.
5. For a failure, `cause.py` alters the reference op by op (`alterations/`) until it errs as the
   kernel does. `search.py` fits each alteration.

`sweep.py` repeats that on other inputs (`variations.py`).

The terms that the package uses:

- result: one output, one gradient, or one tensor that a call changes in place.
- first: the results of the reference's first run, the exact one. They name those of all other runs.
- sigma: the rms of an element's errors in the samples. A score is an error in sigmas.
- sample: the errors of one run whose steps are rounded at random.
- rounded: said of a result whose errors are more than f32 arithmetic explains.
- jump: a place where a small change of a value changes a result by much, as in topk or floor.
- loud run: one whose errors are several times too large, so that it finds the rare jumps too.
- gain: the factor on a run's errors.
- effect: how an alteration moves each result.
- cost: how badly an alteration fits the kernel's errors.
"""
