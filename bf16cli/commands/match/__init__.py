"""`match`: any kernel, with its gradients, against a reference that is plain PyTorch.

Start at `run.py`. The reference runs once in f64, which gives the exact results, and then several
times with random rounding errors, which show how far off a correct kernel can be: the noise
(`expectation.py`). Each of the kernel's results is held to that (`rule.py`), and judged as `check`
judges an output. For a failure, the reference is altered op by op until it errs alike (`cause.py`).
"""
