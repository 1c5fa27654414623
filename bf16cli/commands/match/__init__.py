"""`match`: any kernel, with its gradients, against a reference that is plain PyTorch.

Start at `run.py`. The reference runs once in f64, which gives the exact results, and then several
times with random rounding errors, which show how far off a correct kernel can be: the noise
(`expectation.py`). Each of the kernel's results is held to that (`rule.py`), and judged as `check`
judges an output. For a failure, the reference is altered op by op until it errs alike (`cause.py`).

The terms that the package uses:

- result: one output, one gradient, or one tensor that a call changes in place.
- first: the results of the reference's first run, the exact one. They name those of all other runs.
- sample: the errors of one run whose steps are rounded at random.
- rounded: said of a result whose errors are more than f32 arithmetic explains.
- jump: a place where a small change of a value changes a result by much, as in topk or floor.
- loud run: one whose errors are several times too large, so that it finds the rare jumps too.
- gain: the factor on a run's errors.
- cost: how badly an alteration fits the kernel's errors.
"""
