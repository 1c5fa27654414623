"""Formulas with row reductions in `eval`, and formulas in `check`."""

import numpy as np
import pytest
from scipy import special
from support import cast, finding_ids, normal, steps_apart

import bf16cli
from bf16cli.tensors.tensor import CHUNK
from bf16cli.testing import assert_correct

A, B = cast(normal((40, 50), 1, 2)), cast(normal((40, 50), 2))
SWIGLU = A * special.expit(A) * B


@pytest.mark.parametrize("shape", [(3, 4, 50), (2, CHUNK + 9)])
@pytest.mark.parametrize(
    ("formula", "oracle"),
    [
        ("sum(x*x)", lambda x: (x * x).sum(-1)),
        ("x/mean(abs(x))", lambda x: x / np.abs(x).mean(-1, keepdims=True)),
        ("logsumexp(2*x)", lambda x: special.logsumexp(2 * x, -1)),
        ("-sum(softmax(x)*log_softmax(x))", lambda x: special.entr(special.softmax(x, -1)).sum(-1)),
    ],
)
def test_reductions_work_over_the_last_axis(bf16, formula, oracle, shape):
    np.save("x.npy", x := cast(normal(shape)))
    ours, expected = (
        bf16.results("eval", [formula], "x=x.npy --compute fused"),
        oracle(x.astype(float)),
    )
    assert ours.shape == expected.shape
    assert steps_apart(ours, cast(expected)).max() <= 1
    assert bf16("check", [formula], "x=x.npy --got", cast(expected)).status == 0


def test_an_input_named_n_is_not_the_length_of_a_row():
    got = cast(cast(A.mean(-1)) * 3)
    assert bf16cli.check("mean(a)*n", {"a": A, "n": 3}, got=got).passed


def test_a_vector_beside_rows_is_a_weight():
    got = cast(A / np.sqrt(np.mean(A * A, -1, keepdims=True)) * B[0])
    assert bf16cli.check("x*rsqrt(mean(x*x))*w", {"x": A, "w": B[0]}, got=got).passed


def test_the_step_that_overflows_is_named():
    report = bf16cli.evaluate("x/sum(x)", {"x": np.full((2, 300), 300.0)}, dtype="f16")
    assert report.findings[0].message.startswith("sum(x) overflows")


def test_a_log_of_a_softmax_has_a_cure(bf16):
    report = bf16.json("eval 'log(softmax(x))' x=9,0,1")
    assert "log_softmax(x)" in report["findings"][0]["message"]
    assert finding_ids(report) == ["known-trap"]


def test_f32_keeps_an_array_whole():
    x = 1 + normal(500, 3, 1e-3)
    assert bf16cli.check("f32(x) - 1", {"x": x}, got=cast(x - 1)).verdict == "exact"
    assert not bf16cli.check("f32(x) - 1", {"x": x}, got=cast(x) - 1).passed


def test_the_reference_of_an_op_in_a_formula_is_its_accurate_form():
    x = -np.arange(5, 12, 0.25)
    assert (
        bf16cli.check("2*gelu(x)", {"x": x}, got=cast(2 * x * special.ndtr(x))).verdict == "exact"
    )


def test_the_command_and_the_assertion_take_a_formula(bf16):
    np.savez("in.npz", a=A, b=B)
    report = bf16.json("check 'silu(a)*b' a=in.npz:a b=in.npz:b --got", cast(SWIGLU))
    assert report["verdict"] in ("exact", "close")
    assert bf16("check a-b a=in.npz:a b=in.npz:b --got", cast(A - B)).status == 0
    assert bf16("check -a a=in.npz:a --got", -A).status == 0
    with pytest.raises(AssertionError, match=r"swish\s+in\s+place\s+of\s+gelu\(a\)"):
        assert_correct("gelu(a)*b", {"a": A, "b": B}, got=cast(SWIGLU))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("gleu 1", "Did you mean gelu?"),
        ("gleu x=1", "Did you mean gelu?"),
        ("log-sofmax 1,2", "Did you mean log_softmax?"),
        ("'gleu(x)' x=1", "Unknown function"),
        ("'a*b' 1 2", "NAME=INPUT"),
        ("'a*b' a=1", "Unknown name"),
        ("'a*b' a=1 b=1 --backward", "belongs to an op"),
        ("'sum(a, 0)' a=1", "over the last axis"),
    ],
)
def test_refusals(bf16, command, cause):
    assert cause in bf16.error("check", command, "--got 1")


def test_a_bias_lies_along_the_rows():
    x, bias = cast(normal((4, 4))), cast(normal(4, 1))
    report = bf16cli.check("relu(x + bias)", {"x": x, "bias": bias}, got=cast((x + bias).clip(0)))
    assert report.verdict == "exact"


def test_a_column_holds_a_value_for_each_row():
    x, scale = cast(normal((4, 6))), cast(normal((4, 1), 1))
    assert bf16cli.check("x*s", {"x": x, "s": scale}, got=cast(x * scale)).verdict == "exact"


def test_rows_of_zeros_make_no_region_of_the_others():
    x = cast(normal((64, 50)))
    x[:8] = 0
    report = bf16cli.check("x*x", {"x": x}, got=cast(x * x * (1.5 + normal(x.shape, 1, 0.1))))
    assert report.cause.id == "unexplained"
