"""Kernels whose inputs, scalars or outputs are not all in one format."""

import numpy as np
import pytest
from support import DTYPES, cast, normal

import bf16cli

PAIRS = [("bf16", "e4m3"), ("f16", "bf16"), ("bf16", "f16"), ("f32", "e5m2")]


def stored(values, name):
    return np.asarray(values, np.float32).astype(DTYPES.get(name, np.float32))


def silu(x):
    x = x.astype(np.float32)
    return x / (1 + np.exp(-x))


def rms_norm(x):
    x = x.astype(np.float32)
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5)


def ids(report):
    return [finding.id for finding in report.findings]


@pytest.mark.parametrize("kernel", [silu, rms_norm])
@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_a_kernel_may_read_one_format_and_write_another(kernel, source, target):
    x = stored(normal((32, 256), scale=2), source)
    report = bf16cli.check(kernel.__name__, x, got=stored(kernel(x), target))
    assert (report.verdict in ("exact", "close"), ids(report)) == (True, [])
    faulty = bf16cli.check(kernel.__name__, x, got=stored(1.25 * kernel(x), target))
    assert (faulty.verdict, faulty.cause.id) == ("fail", "scale-factor")


@pytest.mark.parametrize(("source", "target"), [PAIRS[0], PAIRS[1], PAIRS[3]])
def test_a_kernel_that_casts_first_passes_and_is_told(source, target):
    x = stored(normal((32, 256), scale=2), source)
    report = bf16cli.check("silu", x, got=stored(silu(stored(x, target)), target))
    assert (report.passed, ids(report)) == (True, ["cast-inputs"])


def test_an_input_may_exceed_the_range_of_an_fp8_output():
    x = normal((8, 256))
    x[:, 0] = 600
    x = stored(x, "bf16")
    assert bf16cli.check("rms_norm", x, got=stored(rms_norm(x), "e4m3")).verdict == "exact"


@pytest.mark.parametrize("scalar", [0.1, np.float32(0.1), np.array(0.1, np.float32)])
def test_a_scalar_may_stay_in_f32_or_be_cast(scalar):
    x = cast(normal(4096))
    kept = bf16cli.check("mul", x, scalar, got=cast(x * np.float32(0.1)))
    assert (kept.passed, ids(kept)) == (True, [])
    rounded = bf16cli.check("mul", x, scalar, got=cast(x * cast(0.1)))
    assert (rounded.verdict, ids(rounded)) == ("exact", ["cast-inputs"])
    assert not bf16cli.check("mul", x, scalar, got=cast(x * np.float32(0.101))).passed


def test_a_decay_that_the_cast_makes_1_is_told():
    values = {"x": cast(normal(4096)), "y": cast(normal(4096, 1)), "a": 0.999}
    report = bf16cli.check("a*x + (1 - a)*y", values, got=values["x"])
    assert "a = 0.999 becomes 1" in report.findings[0].message


def test_f32_statistics_beside_a_narrow_output_are_judged_in_f32():
    y, total = normal((8, 64)).astype(float) / 3, normal(64, 1).astype(float) / 3
    got = stored(y, "bf16"), total.astype(np.float32)
    assert [row.dtype for row in bf16cli.compare(got, (y, total)).tensors] == ["bf16", "f32"]
    assert bf16cli.compare(got, (y, total)).verdict == "exact"
    assert not bf16cli.compare(got, (y, 1.001 * total)).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("seed", range(3))
def test_autograd_of_quick_gelu_passes(torch, dtype, seed):
    x, g = (torch.from_numpy(normal(9600, seed + n)).to(getattr(torch, dtype)) for n in (0, 9))
    x.requires_grad_()
    (x * torch.sigmoid(1.702 * x)).backward(g)
    assert bf16cli.check("quick_gelu", x, backward=True, grad=g, got=x.grad).passed


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_kernel_on_f32_inputs_keeps_the_error_bound_of_its_formula(torch, name, dtype):
    x = torch.from_numpy(normal((128, 256), scale=2))
    got = torch.nn.functional.gelu(x, approximate="tanh" if "tanh" in name else "none")
    report = bf16cli.check(name, x, got=got.to(getattr(torch, dtype)))
    assert (report.passed, "wide-inputs" in ids(report)) == (True, True)


@pytest.mark.parametrize("source", ["float16", "float32"])
@pytest.mark.parametrize("name", ["softmax", "layer_norm"])
def test_a_guess_at_the_casts_hides_no_fault_of_a_gradient(torch, name, source):
    x, g = (torch.from_numpy(normal((32, 256), n)).to(getattr(torch, source)) for n in (0, 1))
    wide = x.float().clone().requires_grad_()
    y = wide.softmax(-1) if name == "softmax" else torch.nn.functional.layer_norm(wide, [256])
    (exact,) = torch.autograd.grad(y, wide, g.float())
    truncated = (exact.view(torch.int32) & -65536).view(torch.float32)
    correct, faulty = (
        bf16cli.check(name, x, backward=True, grad=g, got=got.bfloat16())
        for got in (exact, truncated)
    )
    assert (correct.passed, faulty.passed, faulty.cause.id) == (True, False, "truncation")


@pytest.mark.parametrize("formula", ["x*s + s", "tanh(x*s) + s"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_named_scalar_is_allowed_what_a_literal_is(torch, formula, dtype):
    x = torch.from_numpy(normal(8192)).to(getattr(torch, dtype))
    got = ((x * 0.1).tanh() if "tanh" in formula else x * 0.1) + 0.1
    assert bf16cli.check(formula, {"x": x, "s": 0.1}, got=got).passed
    assert not bf16cli.check(formula, {"x": x, "s": 0.103}, got=got).passed


@pytest.mark.parametrize("divisor", [3, 7, 1000])
def test_a_division_by_a_scalar_may_go_through_its_reciprocal(divisor):
    x = normal(4096).astype(np.float16)
    assert bf16cli.check("div", x, divisor, got=x * np.float16(1 / divisor)).passed


def test_steps_in_the_format_of_the_inputs_are_named():
    x, weight = stored(normal((16, 100)), "bf16"), 1 + normal(100, 1, 0.1)
    cause = bf16cli.check("rms_norm", x, weight=weight, got=cast(rms_norm(x)) * weight).cause
    assert (cause.id, "bf16(...)" in cause.message) == ("stepwise", True)


def test_a_list_of_unlike_arrays_is_not_promoted(torch):
    x, counts = torch.randn(8).bfloat16(), torch.arange(1000, 1008)
    assert not bf16cli.compare([x, counts + 1], [x, counts]).passed
    assert bf16cli.compare([x, counts], [x, counts]).verdict == "exact"
    assert bf16cli.compare([x, x.float()], [x.double(), x.double()]).verdict == "exact"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_class_weights_that_stay_in_f32_are_added_up_so(torch, dtype):
    x = torch.from_numpy(normal((16, 100))).to(getattr(torch, dtype))
    weight, target = torch.from_numpy(1 + normal(100, 1, 0.2)), torch.arange(16) * 5
    wide = x.float().requires_grad_()
    torch.nn.functional.cross_entropy(wide, target, weight).backward()
    got = wide.grad.to(x.dtype)
    assert bf16cli.check("cross_entropy", x, target, weight=weight, backward=True, got=got).passed
