"""The operators and functions of MindSpore's BFloat16, and a few more of their kind."""

from bf16cli.ops.op import A, B, Family, Forms, Input, Op, X
from bf16cli.report.ids import Id

_PAIR = (A, B)


def _binary(name: str, summary: str, formula: str, *findings: Id) -> Op:
    return Op(name, Family.ARITHMETIC, summary, Forms(formula), inputs=_PAIR, findings=findings)


def _comparison(name: str, symbol: str) -> Op:
    formula = f"a {symbol} b"
    return Op(name, Family.COMPARISON, f"1 if {formula}, else 0", Forms(formula), inputs=_PAIR)


def _math(name: str, summary: str, *textbook: str, jax: str = "", system: str = "MindSpore") -> Op:
    forms = Forms(f"{name}(x)", textbook=textbook, jax=(jax,) if jax else ())
    return Op(name, Family.MATH, summary, forms, system=system)


def _extreme(name: str, summary: str) -> Op:
    # PyTorch and JAX pass a NaN on from either side.
    forms = Forms(f"{name}(a, b)", conventions=(f"where(isnan(b), b, {name}(a, b))",))
    return Op(name, Family.ARITHMETIC, f"{summary}; a on a tie or a NaN", forms, inputs=_PAIR)


JAX_EXPM1 = "where(abs(x) > 0.5, exp(x) - 1, tanh(x/2)*(exp(x) + 1))"

# `pow` with one input is oneDNN's; the catalogue picks this one when there are two.
POWER = _binary("pow", "a to the power b", "a**b")

ARITHMETIC = (
    _binary("add", "a + b", "a + b", Id.ABSORPTION),
    _binary("sub", "a - b", "a - b", Id.ABSORPTION),
    _binary("mul", "a*b", "a*b"),
    _binary("div", "a/b", "a/b"),
    Op(
        "div_count",
        Family.ARITHMETIC,
        "x over a count n, which stays f32",
        Forms("x/n"),
        inputs=(X, Input("n", is_cast=False)),
    ),
    Op("neg", Family.ARITHMETIC, "flips the sign bit", Forms("-x")),
    _extreme("min", "the lesser"),
    _extreme("max", "the greater"),
    _comparison("eq", "=="),
    _comparison("ne", "!="),
    _comparison("lt", "<"),
    _comparison("le", "<="),
    _comparison("gt", ">"),
    _comparison("ge", ">="),
    Op("isnan", Family.COMPARISON, "1 for a NaN, else 0", Forms("isnan(x)")),
    Op("isinf", Family.COMPARISON, "1 for an infinity, else 0", Forms("isinf(x)")),
    Op("isfinite", Family.COMPARISON, "1 for a finite value, else 0", Forms("isfinite(x)")),
    _math("log1p", "log(1 + x), accurate near 0", "log(1 + x)"),
    _math("log10", "logarithm to base 10", jax="log(x)*0.4342944819032518"),
    _math("sin", "sine"),
    _math("cos", "cosine"),
    _math("tan", "tangent"),
    _math("floor", "rounds down to an integer"),
    _math("ceil", "rounds up to an integer"),
    _math("expm1", "exp(x) - 1, accurate near 0", "exp(x) - 1", jax=JAX_EXPM1, system="PyTorch"),
    _math("erf", "error function", system="PyTorch"),
    Op(
        "rsqrt",
        Family.MATH,
        "1/sqrt(x)",
        Forms("1/sqrt(x)", pytorch=("1/sqrt(x)",)),
        system="PyTorch",
    ),
    Op("reciprocal", Family.MATH, "1/x", Forms("1/x"), system="PyTorch"),
)
