"""Ops over a row of `n` elements. `amax` is the row's largest value."""

from functools import partial

from bf16cli.ops.op import BIAS, WEIGHT, A, B, Extent, Family, Forms, KnownBug, Op, Requirement
from bf16cli.report.ids import Id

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

SHIFTED = "m = amax(x); e = exp(x - m)"
# The peak's own term, 1, is kept apart, or it would swallow a tiny rest before the log.
LOG_OF_REST = "m = amax(x); s = log1p(sum(x == m) - 1 + sum(where(x == m, 0, exp(x - m))))"
ROUNDED_LOG = "store(log(store(sum(e))))"
_FROM_STORED_SOFTMAX = "y = store(softmax(x)); y*(g - sum(g*y))"
_RMS = "u = g*w; r = rsqrt(sum(x*x)/n + eps)"
_CENTRED = "u = g*w; m = sum(x)/n; d = x - m; v = sum(d*d)/n + eps; r = rsqrt(v)"
# PyTorch expands the gradient in x, and takes the mean and 1/deviation as it stored them.
_EXPANDED = (
    "u = g*w; k = sum(x)/n; m = store(k); r = store(rsqrt(sum(square(x - k))/n + eps));"
    " c = (sum(u)*m - sum(u*x))*r*r*r/n; r*u + c*x + (-c*m - sum(u)*r/n)"
)
_ONE_PASS = "m = sum(x)/n; (x - m)*rsqrt(sum(x*x)/n - m*m + eps)"


def _known_bugs_of_norm(data: str) -> dict[Id, KnownBug]:
    return {
        Id.UNBIASED_VARIANCE: KnownBug(
            f"d = {data}; d*rsqrt(sum(d*d)/(n - 1) + eps)",
            "The variance is divided by n - 1, as torch.var does by default. Divide by n.",
        ),
        Id.MISPLACED_EPS: KnownBug(
            f"d = {data}; d/(sqrt(sum(d*d)/n) + eps)",
            "eps is added after the square root. Add it before, to the mean square.",
        ),
    }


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
            f"{SHIFTED}; e/sum(e)",
            jax=(f"{SHIFTED}; e/sum(e)", f"{SHIFTED}; e*(1/sum(e))"),
            textbook=("exp(x)/sum(exp(x))",),
        ),
        backward=Forms(
            "y = softmax(x); y*(g - sum(g*y))",
            # A constant added to g changes nothing, and without the peak's nothing cancels.
            "y = softmax(x); d = g - amax(where(x == amax(x), g, -inf)); y*(d - sum(d*y))",
            jax=(
                f"{SHIFTED}; s = sum(e); (g/s - block_sum(g*(1/(s*s))*e))*e",
                f"{SHIFTED}; y = e/sum(e); y*g - y*sum(y*g)",
            ),
            partly_rounded=_FROM_STORED_SOFTMAX,
            off_last_axis=_FROM_STORED_SOFTMAX,
        ),
        from_output=Forms(
            "y*(g - sum(g*y))",
            jax=("y*(g - sum(g*y))", "y*g - y*sum(y*g)"),
        ),
        findings=(Id.ROW_SUM,),
    ),
    _reduction(
        "log_softmax",
        summary="log(softmax(x))",
        forward=Forms(
            f"{SHIFTED}; x - m - log(sum(e))",
            f"{LOG_OF_REST}; x - m - s",
            jax=(f"{SHIFTED}; x - m - log(sum(e))",),
            textbook=("x - log(sum(exp(x)))", f"{SHIFTED}; log(e/sum(e))"),
            partly_rounded=f"{SHIFTED}; x - m - {ROUNDED_LOG}",
        ),
        backward=Forms(
            "g - softmax(x)*sum(g)",
            "y = log_softmax(x); -g*expm1(y) - exp(y)*(sum(g) - g)",
            in_f32=("g - exp(log_softmax(x))*sum(g)",),
            jax=(f"{SHIFTED}; g - block_sum(g)/sum(e)*e",),
            partly_rounded=f"{SHIFTED}; g - exp(store(x - m - {ROUNDED_LOG}))*sum(g)",
            off_last_axis="g - exp(store(log_softmax(x)))*sum(g)",
        ),
        from_output=Forms(
            "g - exp(y)*sum(g)",
            "-g*expm1(y) - exp(y)*(sum(g) - g)",
            jax=("g - exp(y)*sum(g)",),
        ),
        findings=(Id.ROUNDED_NORMALISER,),
    ),
    _reduction(
        "logsumexp",
        summary="log of the sum of exp(x)",
        forward=Forms(
            f"{SHIFTED}; where(isinf(m), m, m + log(sum(e)))",
            f"{LOG_OF_REST}; where(isinf(m), m, m + s)",
            pytorch=(f"{SHIFTED}; m + log(sum(e))",),
            textbook=("log(sum(exp(x)))",),
        ),
        gives_one_per_row=True,
    ),
    _norm(
        "rms_norm",
        summary="x over the root of its mean square",
        # f32's epsilon, for inputs of 16 bits too.
        pytorch_defaults={"eps": 2.0**-23},
        forward=Forms(
            "x*rsqrt(sum(x*x)/n + eps)",
            pytorch=("store(x*rsqrt(sum(x*x)/n + eps))",),
            jax=("x*(1/sqrt(sum(x*x)/n + eps))",),
            known_bugs=_known_bugs_of_norm("x"),
        ),
        backward=Forms(
            f"{_RMS}; r*(u - x*r*r*sum(u*x)/n)",
            pytorch=("u = store(g*w); r = rsqrt(sum(x*x)/n + eps); r*(u - x*r*r*sum(u*x)/n)",),
            jax=(f"{_RMS}; c = block_sum(x*u)*(-0.5*(r/(sum(x*x)/n + eps)))/n; u*r + x*c + c*x",),
        ),
    ),
    _norm(
        "layer_norm",
        summary="x less its mean, over its standard deviation",
        forward=Forms(
            "d = x - sum(x)/n; d*rsqrt(sum(square(d))/n + eps)",
            pytorch=("d = x - sum(x)/n; store(d*rsqrt(sum(square(d))/n + eps))",),
            jax=(_ONE_PASS, "d = x - sum(x)/n; d*(1/sqrt(sum(square(d))/n + eps))"),
            textbook=(_ONE_PASS,),
            known_bugs=_known_bugs_of_norm("x - sum(x)/n"),
        ),
        backward=Forms(
            f"{_CENTRED}; c = u - sum(u)/n; r*(c - d*r*r*sum(c*d)/n)",
            in_f32=(
                f"{_CENTRED}; r*(u - sum(u)/n - d*r*sum(u*d*r)/n)",
                _EXPANDED.replace("store", ""),
            ),
            jax=(f"{_CENTRED}; c = u*r + block_sum(d*u)*(-0.5*(r/v))/n*(2*d); c - block_sum(c)/n",),
            partly_rounded=_EXPANDED,
            off_last_axis=_EXPANDED,
        ),
        optional_inputs=(WEIGHT, BIAS),
    ),
)
