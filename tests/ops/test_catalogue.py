import operator

import numpy as np
import pytest
from support import DTYPES, assert_same, cast, every_value, steps_apart

from bf16cli.ops import catalogue
from bf16cli.ops.op import Family

ALL = every_value()
SHUFFLED = np.random.default_rng(0).permutation(ALL)
SPECIAL = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan], np.float32)
A, B = np.concatenate([ALL, SPECIAL.repeat(7)]), np.concatenate([SHUFFLED, np.tile(SPECIAL, 7)])


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"])
def test_operators_equal_ml_dtypes(bf16, name):
    with np.errstate(all="ignore"):
        function = getattr(operator, name.replace("div", "truediv"))
        expected = function(A.astype(DTYPES["bf16"]), B.astype(DTYPES["bf16"])).astype(np.float32)
    assert_same(bf16.results("op", name, A, B), expected)


@pytest.mark.parametrize(("name", "function"), [("min", min), ("max", max)])
def test_min_and_max_keep_the_first_on_a_tie_or_a_nan(bf16, name, function):
    assert_same(bf16.results("op", name, A, B), list(map(function, A.tolist(), B.tolist())))


@pytest.mark.parametrize(
    "name",
    [
        *("isnan", "isinf", "isfinite", "floor", "ceil", "sqrt", "reciprocal"),
        *("exp", "expm1", "log", "log1p", "log10", "sin", "cos", "tan", "tanh"),
    ],
)
def test_functions_equal_ml_dtypes(bf16, name):
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(ALL.astype(DTYPES["bf16"])).astype(np.float32)
    steps = steps_apart(bf16.results("op", name, "all"), expected)
    assert steps.max() <= 1
    assert steps.sum() <= 3


def test_neg_and_abs_touch_only_the_sign_bit(bf16):
    patterns = np.arange(1 << 16)
    for name, expected in (("neg", patterns ^ 0x8000), ("abs", patterns & 0x7FFF)):
        bf16("op", name, "all --force --out bits.npy@bf16")
        np.testing.assert_array_equal(np.load("bits.npy"), expected)


def test_division_by_a_count_keeps_the_count_in_f32(bf16):
    for command, bits in (("op div_count 1 257", "0x3B7F"), ("op div 1 257", "0x3B80")):
        assert bf16.json(command)["elements"][0]["bits"] == bits
    for formula in ("x/f32(n)", "x/f32(257)", "div_count(x, 257)"):
        assert bf16.json("eval", [formula], "x=1 n=257")["elements"][0]["bits"] == "0x3B7F"


def test_pow_takes_one_input_or_two(bf16):
    assert bf16.json("op pow 3 --alpha 2 --beta 3")["reduced"]["result"] == 54
    assert bf16.json("op pow 2 -3")["reduced"]["result"] == 0.125


def test_all_28_onednn_names_work(bf16):
    names = [name for op in catalogue.OPS.values() for name in catalogue.onednn_names(op)]
    assert len(names) == 28
    assert all(bf16("op", name, "0.5").status == 0 for name in names)


@pytest.mark.parametrize(
    "name", [op.name for op in catalogue.OPS.values() if op.family is Family.ACTIVATION]
)
def test_nan_gives_nan(bf16, name):
    assert bf16.json("op", name, "nan")["reduced"]["result"] == "nan"


@pytest.mark.parametrize(
    ("alias", "meaning"),
    [
        ("sigmoid", "logistic"),
        ("silu", "swish"),
        ("softplus", "soft_relu"),
        ("GELU", "gelu_erf"),
        ("leaky_relu", "relu --alpha 0.01"),
        ("relu6", "clip_v2 --alpha 0 --beta 6"),
    ],
)
def test_aliases(bf16, alias, meaning):
    assert_same(bf16.results("op", alias, "all"), bf16.results("op", meaning, "all"))


def test_relu_of_minus_infinity_is_zero_and_round_ties_to_even(bf16):
    assert bf16.results("op relu -inf").tolist() == [0]
    assert bf16.results("op round 0.5,1.5,2.5,-3.5").tolist() == [0, 2, 2, -4]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_three_ways_to_compute(bf16, dtype):
    x = every_value(dtype)
    x = x[np.abs(x) < 16]
    once = cast(np.float32(0.3) * x + np.float32(0.1), dtype)
    twice = cast(cast(np.float32(0.3) * x, dtype) + np.float32(0.1), dtype)
    for compute, expected in (("fused", once), ("stepwise", twice)):
        ours = bf16.results(
            "op linear", x, f"--alpha 0.3 --beta 0.1 --dtype {dtype} --compute {compute}"
        )
        np.testing.assert_array_equal(ours, expected)
    assert bf16.results("op gelu -7 --compute ideal") == cast(-8.958688e-12)


def test_rounding_applies_to_results_and_ftz_to_inputs_too(bf16):
    assert bf16.results("op div 2 3 --rounding truncate") == 0.6640625
    assert bf16.results("op abs 0.999 --rounding truncate") == 1
    assert bf16.results("op mul 3e-39 1e10 --ftz") == 0
    assert bf16.results("op mul 1e-30 1e-9 --ftz") == 0


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("clip 1 --alpha 2 --beta 1", "beta >= alpha"),
        ("relu 1 --alpha -1 --backward --from-output", "alpha >= 0"),
        ("elu_use_dst_for_bwd 1 --alpha -1", "alpha >= 0"),
        ("soft_relu 1 --alpha 0", "must not be 0"),
        ("tanh 1 --alpha 1", "tanh has no --alpha"),
        ("tanh 1 --dtype u8", "relu, linear and clip"),
        ("relu 1 --dtype s8 --backward", "forward pass"),
        ("relu 1 --dtype f32", "f32 is not one"),
        ("round 1 --backward", "no gradient"),
        ("gelu 1 --backward --from-output", "no gradient from its output"),
        ("tanh 1 --from-output", "Add --backward"),
        ("tanh 1 --grad 2", "Add --backward"),
        ("tanh 1 --axis 0", "belongs to the reductions"),
        ("tanh 1 --accumulate f32", "belongs to the reductions"),
        ("tanh 1 --reduction sum", "belongs to the losses"),
        ("tanh 1 --weight 2", "no --weight"),
        ("bce 0.5 1 --pos-weight 2", "no --pos-weight"),
        ("bce 0.5", "takes 2 inputs"),
        ("gleu 1", "Did you mean gelu?"),
        ("bce 0.5,1.5 1", "1.5 at index [1]"),
        ("bce 0.5,-2 1", "use bce_with_logits"),
        ("bce nan 1", "NaN"),
        ("bce_with_logits 3 -1", "a target must be in [0, 1]"),
        ("relu 1.2.3", "'1.2.3' is not a number"),
        ("relu nothing.npy", "nothing.npy: no such file"),
        ("relu 1 --max-ulp -1", "at least 0"),
    ],
)
def test_refusals(bf16, command, cause):
    assert cause in bf16.error("op", command)


def test_ops_lists_every_op_and_shows_its_formulas(bf16):
    listing = bf16("ops").out
    assert all(f"  {name} " in listing for name in catalogue.OPS)
    assert "(t - 1)*max(log1p(-p), -100)" in bf16("ops bce").out
    assert bf16.json("ops leaky_relu")[0]["parameters"] == {"alpha": 0.01}
