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
