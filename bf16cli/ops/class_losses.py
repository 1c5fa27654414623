"""PyTorch's CPU losses over classes. `w` weighs a class, and the total is divided by `n`."""

import math
from dataclasses import replace

from bf16cli.ops.op import WEIGHT, Domain, Extent, Family, Forms, Input, Op, Role, X
from bf16cli.ops.reductions import LOG_OF_REST, ROUNDED_LOG, SHIFTED
from bf16cli.report.ids import Id

# The log-probabilities that PyTorch stores, along the last axis and along another.
_STORED = f"{SHIFTED}; y = store(x - m - {ROUNDED_LOG})"
_STORED_ONCE = "y = store(log_softmax(x))"
_LOG_SUM_EXP = f"{SHIFTED}; y = x - (m + log(sum(e)))"


def _gradient(u: str, stored_u: str, jax_sum: str) -> Forms:
    """`u` is minus the gradient of the log-probabilities, and `stored_u` that gradient."""
    from_log = f"u = {u}; exp(y)*sum(u) - u"
    stored = f"u = {stored_u}; u - exp(y)*sum(u)"
    return Forms(
        f"u = {u}; softmax(x)*sum(u) - u",
        f"y = log_softmax(x); u = {u}; exp(y)*(sum(u) - u) + u*expm1(y)",
        in_f32=(f"{_LOG_SUM_EXP}; {from_log}",),
        pytorch=(f"{_STORED}; {stored.replace('stored_n', 'n')}",),
        jax=(f"{SHIFTED}; u = {u}; {jax_sum}(u)/sum(e)*e - u",),
        textbook=(f"u = {u}; exp(x)/sum(exp(x))*sum(u) - u",),
        partly_rounded=f"{_STORED}; {stored}",
        off_last_axis=f"{_STORED_ONCE}; {stored}",
    )


def _of_class(loss: str) -> str:
    """An index becomes a row that is 1 at its class, or all 0 if ignored. `z` is that logit."""
    picked = "z = amax(where(t, x, -inf)); v = amax(where(t, w, -inf))"
    *parts, last = loss.split("; ")
    return "; ".join([picked, *parts, f"where(amax(t), ({last})*v, 0)"])


_CROSS_ENTROPY = Op(
    "cross_entropy",
    Family.LOSS,
    "of logits, and class indexes or probabilities",
    Forms(
        "-sum(log_softmax(x)*t*w)",
        "-sum(where(t == 0, 0, log_softmax(x)*t*w))",
        in_f32=(f"{_LOG_SUM_EXP}; -sum(y*t*w)",),
        jax=(f"{SHIFTED}; -sum((x - m - log(sum(e)))*t*w)",),
        textbook=("-sum((x - log(sum(exp(x))))*t*w)", "-sum(log(softmax(x))*t*w)"),
        partly_rounded=f"{_STORED}; -sum(store(store(y*t)*w))",
        off_last_axis=f"{_STORED_ONCE}; -sum(store(store(y*t)*w))",
    ),
    backward=_gradient("g/n*w*t", "store(store(-store(g/n)*w)*t)", "block_sum"),
    inputs=(X, Input("t", Role.TARGET)),
    optional_inputs=(WEIGHT,),
    settings=("ignore_index",),
    reduces=Extent.CLASSES,
    gives_one_per_row=True,
    system="PyTorch",
    findings=(Id.ROUNDED_NORMALISER, Id.NARROW_TOTAL),
)
_OF_INDEXES = replace(
    _CROSS_ENTROPY,
    forward=Forms(
        _of_class(f"{SHIFTED}; -(z - m - log(sum(e)))"),
        _of_class(f"{LOG_OF_REST}; m - z + s"),
        in_f32=(_of_class(f"{SHIFTED}; m + log(sum(e)) - z"),),
        jax=(
            _of_class(f"{SHIFTED}; -(z - m - log(sum(e)))"),
            _of_class(f"{SHIFTED}; m + log(sum(e)) - z"),
        ),
        textbook=(
            _of_class("log(sum(exp(x))) - z"),
            _of_class(f"{SHIFTED}; -log(exp(z - m)/sum(e))"),
        ),
        partly_rounded=_of_class(f"{SHIFTED}; -store(z - m - {ROUNDED_LOG})"),
        off_last_axis=_of_class(f"{SHIFTED}; -store(z - m - log(sum(e)))"),
    ),
    backward=_gradient("where(t, g/n*w, 0)", "where(t, store(-store(g/stored_n)*w), 0)", "sum"),
    inputs=(X, Input("t", Role.TARGET, is_cast=False)),
)

_FOR_LOGS = "If these are log-probabilities, add `log_target=True`, or swap the two inputs."
_KL = "where(t == 0, 0, t*log(t)) - t*x"
_KL_FACTORED = "where(t == 0, 0, t*(log(t) - x))"
_KL_OF_LOGS = "exp(t)*(t - x)"
_KL_DIV = Op(
    "kl_div",
    Family.LOSS,
    "KL divergence of log-probabilities from a target",
    Forms(_KL, _KL_FACTORED, pytorch=(_KL,), jax=(_KL_FACTORED,)),
    backward=Forms("-(g/n)*t", pytorch=("-(g/n)*t",)),
    inputs=(
        X,
        Input("t", Role.TARGET, domain=Domain("a target", 0, math.inf, lambda _: _FOR_LOGS)),
    ),
    settings=("log_target", 'reduction="batchmean"'),
    system="PyTorch",
    findings=(Id.NOT_LOG_PROBABILITIES, Id.CLOSE_DISTRIBUTIONS),
)
_OF_LOGS = replace(
    _KL_DIV,
    forward=Forms(_KL_OF_LOGS, f"where(t == -inf, 0, {_KL_OF_LOGS})", pytorch=(_KL_OF_LOGS,)),
    backward=Forms("-(g/n)*exp(t)", pytorch=("-(g/n)*exp(t)",)),
    inputs=(X, Input("t")),
)

CLASS_LOSSES = (replace(_CROSS_ENTROPY, twin=_OF_INDEXES), replace(_KL_DIV, twin=_OF_LOGS))
