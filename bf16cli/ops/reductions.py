"""Ops over a row of `n` elements. `amax` is the row's largest value."""

from functools import partial

from bf16cli.ops.op import WEIGHT, A, B, Extent, Family, Forms, Op, Requirement, Slip

_reduction = partial(Op, family=Family.REDUCTION, system="PyTorch", reduces=Extent.LAST_AXIS)
_total = partial(_reduction, reduces=Extent.EVERYTHING, gives_one_per_row=True)
_norm = partial(
    _reduction,
    parameters={"eps": 1e-5},
    requirement=Requirement(
        lambda given: given["eps"] >= 0, "needs an `eps` that is not negative."
    ),
    optional_inputs=(WEIGHT,),
)

_SHIFTED = "m = amax(x); e = exp(x - m)"
# The peak's own term, 1, is kept apart, or it would swallow a tiny rest before the log.
_LOG_OF_REST = "m = amax(x); s = log1p(sum(x == m) - 1 + sum(where(x == m, 0, exp(x - m))))"
_ONE_PASS = "m = sum(x)/n; (x - m)*rsqrt(sum(x*x)/n - m*m + eps)"


def _unbiased(form: str) -> dict[str, Slip]:
    message = "The variance is divided by n - 1, as torch.var does by default. Divide by n."
    return {"unbiased-variance": Slip(form, message)}


REDUCTIONS = (
    _total("sum", summary="adds the elements", forward=Forms("sum(x)")),
    _total(
        "mean", summary="the sum over the count", forward=Forms("sum(x)/n", pytorch=("sum(x)/n",))
    ),
    _reduction("cumsum", summary="every partial sum", forward=Forms("cumsum(x)")),
    _total(
        "dot",
        summary="adds the products of two inputs",
        forward=Forms("sum(a*b)", jax=("sum(store(a*b))",)),
        inputs=(A, B),
    ),
    _reduction(
        "softmax",
        summary="exp(x), scaled so that a row adds up to 1",
        forward=Forms(
            f"{_SHIFTED}; e/sum(e)",
            jax=(f"{_SHIFTED}; e/sum(e)", f"{_SHIFTED}; e*(1/sum(e))"),
            textbook=("exp(x)/sum(exp(x))",),
        ),
        findings=("row-sum",),
    ),
    _reduction(
        "log_softmax",
        summary="log(softmax(x))",
        forward=Forms(
            f"{_SHIFTED}; x - m - log(sum(e))",
            f"{_LOG_OF_REST}; x - m - s",
            jax=(f"{_SHIFTED}; x - m - log(sum(e))",),
            textbook=("x - log(sum(exp(x)))", f"{_SHIFTED}; log(e/sum(e))"),
            partly_rounded=f"{_SHIFTED}; x - m - store(log(store(sum(e))))",
        ),
    ),
    _reduction(
        "logsumexp",
        summary="log of the sum of exp(x)",
        forward=Forms(
            f"{_SHIFTED}; where(isinf(m), m, m + log(sum(e)))",
            f"{_LOG_OF_REST}; where(isinf(m), m, m + s)",
            pytorch=(f"{_SHIFTED}; m + log(sum(e))",),
            textbook=("log(sum(exp(x)))",),
        ),
        gives_one_per_row=True,
    ),
    _norm(
        "rms_norm",
        summary="x over the root of its mean square",
        forward=Forms(
            "x*rsqrt(sum(x*x)/n + eps)",
            pytorch=("store(x*rsqrt(sum(x*x)/n + eps))",),
            slips=_unbiased("x*rsqrt(sum(x*x)/(n - 1) + eps)"),
        ),
    ),
    _norm(
        "layer_norm",
        summary="x less its mean, over its standard deviation",
        forward=Forms(
            "d = x - sum(x)/n; d*rsqrt(sum(square(d))/n + eps)",
            pytorch=("d = x - sum(x)/n; store(d*rsqrt(sum(square(d))/n + eps))",),
            jax=(_ONE_PASS,),
            textbook=(_ONE_PASS,),
            slips=_unbiased("d = x - sum(x)/n; d*rsqrt(sum(square(d))/(n - 1) + eps)"),
        ),
    ),
)
