"""The reference of every op against mpmath, on f32 inputs that reach into the tails."""

import mpmath as mp
import numpy as np
import pytest

from bf16cli.formats.elements import BF16, F16
from bf16cli.ops import catalogue
from bf16cli.ops.op import Family

SIXTH = mp.mpf(1) / 6


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def hard(x):
    return min(max(SIXTH * x + 0.5, 0), 1)


def positive(function):
    return lambda x: function(x) if x > 0 else mp.nan


FORWARD = {
    "relu": lambda x: max(x, 0),
    "leaky_relu": lambda x: x if x > 0 else x * 0.01,
    "tanh": mp.tanh,
    "elu": lambda x: x if x > 0 else mp.expm1(x),
    "square": lambda x: x * x,
    "abs": abs,
    "sqrt": positive(mp.sqrt),
    "swish": lambda x: x * logistic(x),
    "linear": lambda x: x,
    "soft_relu": softplus,
    "mish": lambda x: x * mp.tanh(softplus(x)),
    "logistic": logistic,
    "exp": mp.exp,
    "gelu_tanh": lambda x: (
        x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))) / 2
    ),
    "gelu_erf": lambda x: x * mp.ncdf(x),
    "log": positive(mp.log),
    "clip": lambda x: min(max(x, 0), 6),
    "clip_v2": lambda x: min(max(x, 0), 6),
    "pow": lambda x: x**2,
    "round": mp.nint,
    "hardsigmoid": hard,
    "hardswish": lambda x: x * hard(x),
    "log_sigmoid": lambda x: -softplus(-x),
    "log1p": lambda x: mp.log1p(x) if x > -1 else mp.nan,
    "log10": positive(mp.log10),
    "rsqrt": positive(lambda x: 1 / mp.sqrt(x)),
    "reciprocal": lambda x: 1 / x,
    **{name: getattr(mp, name) for name in ("sin", "cos", "tan", "floor", "ceil", "expm1", "erf")},
}
LOSSES = {
    "bce": lambda p, t, q: -t * mp.log(p) - (1 - t) * mp.log1p(-p),
    "bce_with_logits": lambda x, t, q: q * t * softplus(-x) + (1 - t) * softplus(x),
}


def inputs(largest):
    rng = np.random.default_rng(0)
    sizes = np.concatenate(
        [10 ** rng.uniform(-37, largest, 40), rng.uniform(0, 15, 50), rng.uniform(80, 105, 15)]
    )
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def assert_references(bf16, words, x, function):
    with mp.workdps(130):
        expected = np.array([float(function(mp.mpf(value))) for value in x.tolist()])
    for fmt in (BF16, F16):
        report = bf16.json("op", words[0], x, *words[1:], "--top", x.size, "--dtype", fmt.name)
        assert len(report["worst"]) == x.size
        for element in report["worst"]:
            reference, true = float(element["reference"]), expected[element["index"][0]]
            if abs(true) <= fmt.max_value:
                assert abs(reference - true) <= 0.01 * fmt.spacing(true), element
            else:
                assert not abs(reference) <= fmt.max_value, element


def slope(function):
    return lambda x: mp.diff(function, x, h=abs(x) * mp.mpf(10) ** -30)


def test_every_function_has_an_oracle():
    families = (Family.ACTIVATION, Family.MATH)
    assert {op.name for op in catalogue.OPS.values() if op.family in families} <= set(FORWARD)


@pytest.mark.parametrize("name", FORWARD)
def test_forward(bf16, name):
    assert_references(bf16, [name], inputs(38), FORWARD[name])


@pytest.mark.parametrize("name", [name for name in FORWARD if catalogue.lookup(name).backward])
def test_gradient(bf16, name):
    x = inputs(30)
    x = np.abs(x) if name in ("log", "sqrt") else x
    assert_references(bf16, [name, "--backward"], x, slope(FORWARD[name]))


@pytest.mark.parametrize("target", [0, 1, 0.5, 0.125])
@pytest.mark.parametrize(
    ("name", "q"), [("bce", 1), ("bce_with_logits", 1), ("bce_with_logits", 2.5)]
)
def test_losses(bf16, name, q, target):
    x = inputs(30)
    if name == "bce":
        x = np.concatenate([np.logspace(-11, -0.1, 40), 1 - np.logspace(-7, -1, 30)]).astype(
            np.float32
        )
    words = [name, target, "--reduction none", f"--pos-weight {q}" * (q != 1)]

    def loss(value):
        return LOSSES[name](value, mp.mpf(target), mp.mpf(q))

    assert_references(bf16, words, x, loss)
    assert_references(bf16, [*words, "--backward"], x, slope(loss))


@pytest.mark.parametrize(
    ("name", "values", "gradients"),
    [
        *(
            (name, [0, "inf"], [0, 1])
            for name in ("gelu_erf", "gelu_tanh", "swish", "mish", "soft_relu", "hardswish")
        ),
        ("logistic", [0, 1], [0, 0]),
        ("tanh", [-1, 1], [0, 0]),
        ("log_sigmoid", ["-inf", 0], [1, 0]),
    ],
)
def test_infinity_gives_the_limit(bf16, name, values, gradients):
    for option, expected in (("", values), ("--backward", gradients)):
        elements = bf16.json("op", name, "-inf,inf", option)["elements"]
        assert [element["reference"] for element in elements] == expected


def test_reductions_keep_digits_that_f64_would_lose(bf16):
    assert bf16.json("op sum 1e30,1,-1e30")["reduced"]["reference"] == 1
    first = bf16.json("op log_softmax 0,-50")["elements"][0]
    assert first["reference"] == pytest.approx(-float(softplus(-50)), rel=1e-6, abs=0)
