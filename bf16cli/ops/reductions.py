"""Ops over a row of `n` elements, each a few totals and then a formula."""

from functools import partial

from bf16cli.ops.records import Family, Form, Op, Pass, Total

_reduction = partial(Op, family=Family.REDUCTION, system="PyTorch")

_SUM = Total("total", "sum", "x")
_PEAK = Total("peak", "max", "x")
_EXPONENTIALS = (_PEAK, Total("total", "sum", "exp(x - peak)"))
_UNSHIFTED = (Total("total", "sum", "exp(x)"),)
# The peak's own term, 1, is kept apart, or it would swallow a tiny rest before the log.
_REST = (
    _PEAK,
    Total("peaks", "sum", "x == peak"),
    Total("rest", "sum", "where(x == peak, 0, exp(x - peak))"),
)
_SQUARES = Total("squares", "sum", "x*x")
_EPS = {"eps": 1e-5}


def _plain(formula: str, *totals: Total, textbook: tuple[Form, ...] = ()) -> Pass:
    return Pass(Form(formula, totals), Form(formula, totals), textbook)


REDUCTIONS = (
    _reduction("sum", summary="adds the elements", forward=_plain("total", _SUM)),
    _reduction("mean", summary="the sum over the count", forward=_plain("total/n", _SUM)),
    _reduction(
        "cumsum",
        summary="every partial sum",
        forward=_plain("so_far", Total("so_far", "running", "x")),
    ),
    _reduction(
        "dot",
        summary="adds the products of two inputs",
        forward=_plain("total", Total("total", "sum", "a*b")),
        inputs=("a", "b"),
    ),
    _reduction(
        "softmax",
        summary="exp(x), scaled so that a row adds up to 1",
        forward=_plain(
            "exp(x - peak)/total", *_EXPONENTIALS, textbook=(Form("exp(x)/total", _UNSHIFTED),)
        ),
        findings=("row-sum",),
    ),
    _reduction(
        "log_softmax",
        summary="log(softmax(x))",
        forward=Pass(
            Form("x - peak - log(total)", _EXPONENTIALS),
            Form("x - peak - log1p(peaks - 1 + rest)", _REST),
            textbook=(
                Form("x - log(total)", _UNSHIFTED),
                Form("log(exp(x - peak)/total)", _EXPONENTIALS),
            ),
            partly_rounded=Form("x - peak - store(log(store(total)))", _EXPONENTIALS),
        ),
    ),
    _reduction(
        "logsumexp",
        summary="log of the sum of exp(x)",
        forward=Pass(
            Form("where(isinf(peak), peak, peak + log(total))", _EXPONENTIALS),
            Form("where(isinf(peak), peak, peak + log1p(peaks - 1 + rest))", _REST),
            textbook=(Form("log(total)", _UNSHIFTED),),
        ),
    ),
    _reduction(
        "rms_norm",
        summary="x over the root of its mean square",
        forward=_plain("x*rsqrt(squares/n + eps)", _SQUARES),
        parameters=_EPS,
        takes_weight=True,
    ),
    _reduction(
        "layer_norm",
        summary="x less its mean, over its standard deviation",
        forward=_plain(
            "(x - total/n)*rsqrt(squares/n + eps)",
            _SUM,
            Total("squares", "sum", "square(x - total/n)"),
            textbook=(Form("m = total/n; (x - m)*rsqrt(squares/n - m*m + eps)", (_SUM, _SQUARES)),),
        ),
        parameters=_EPS,
        takes_weight=True,
    ),
)
