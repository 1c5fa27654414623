import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, cast, normal

import bf16cli


@pytest.mark.parametrize("call", ["check('tanh', x, got=got)", "compare(got, np.tanh(x))"])
def test_other_outputs_load_nothing_of_matmul_and_attention(call):
    code = f"""
import sys, numpy as np, bf16cli
x = np.linspace(-3, 3, 1000).astype(np.float16)
got = np.sin(x)
print(bf16cli.{call}.cause.id, *sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    cause, *loaded = done.stdout.split()
    assert cause == "unexplained"
    assert [name for name in loaded if "matmul" in name or "attention" in name] == []


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(("times", "cause"), [(0, "bias-missing"), (2, "bias-twice")])
def test_a_layer_norm_must_add_its_bias_once(torch, dtype, times, cause):
    x, weight, bias = (
        torch.from_numpy(values).to(getattr(torch, dtype))
        for values in (normal(4096).reshape(16, 256), 1 + normal(256, 1, 0.1), normal(256, 2, 0.1))
    )
    got = torch.nn.functional.layer_norm(x, (256,), weight, times * bias)
    report = bf16cli.check("layer_norm", x, weight=weight, bias=bias, got=got)
    assert (report.verdict, report.cause.id) == ("fail", cause)


def test_inputs_that_are_truncated_as_they_are_cast_are_named():
    x = normal(4096)
    truncated = (x.view(np.uint32) & 0xFFFF0000).view(np.float32)
    report = bf16cli.check("exp", x, got=cast(np.exp(truncated)))
    assert (report.verdict, report.cause.id) == ("fail", "truncation")


def test_zeros_are_not_taken_for_the_bits_of_another_format():
    x = cast(normal(256, scale=1e-20))
    report = bf16cli.check("abs", x, got=np.zeros_like(x))
    assert (report.verdict, report.cause.id) == ("fail", "unexplained")


def rms_norm(x, divisor):
    return x / np.sqrt(np.square(x.astype(float)).sum(-1, keepdims=True) / divisor + 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_mistake_in_every_row_is_placed_in_every_row(seed):
    x = cast(normal((8, 333), seed))
    report = bf16cli.check("rms_norm", x, got=cast(rms_norm(x, 332)))
    assert (report.cause.id, report.where.box[0]) == ("unbiased-variance", (0, 7))


@pytest.mark.parametrize(
    ("used", "words"), [(np.ones_like, "leaves out"), (lambda w: 1 + w, "1 +")]
)
def test_another_weight_is_named(used, words):
    x, weight = cast(normal((8, 128))), cast(normal(128, 1))
    cause = bf16cli.check(
        "rms_norm", x, got=cast(rms_norm(x, 128) * used(weight)), weight=weight
    ).cause
    assert cause.id == "other-op"
    assert words in cause.message


def test_swapped_inputs_are_named():
    a, b = cast(normal((2, 500)))
    report = bf16cli.check("silu(a)*b", {"a": a, "b": b}, got=cast(b / (1 + np.exp(-b)) * a))
    assert "a and b the other way round" in report.cause.message


@pytest.mark.parametrize("scale", [25, 35, 40, 60])
def test_a_softmax_that_overflows_f32_is_told_to_subtract_its_maximum(scale):
    x = cast(normal((64, 512), scale=scale))
    with np.errstate(all="ignore"):
        got = cast(np.exp(x) / np.exp(x).sum(-1, keepdims=True))
    cause = bf16cli.check("softmax", x, got=got).cause
    assert cause.id == "f32-formula"
    assert "Subtract the row's largest value" in cause.message


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm", "rms_norm"])
@pytest.mark.parametrize(("length", "block"), [(500, 512), (300, 320), (77, 128)])
def test_lanes_that_are_padded_with_zeros_are_named(torch, name, length, block):
    x = torch.from_numpy(normal((32, length)) - 1).bfloat16()
    padded = torch.nn.functional.pad(x.float(), (0, block - length))
    options = {"normalized_shape": [block], "eps": 1e-5} if "norm" in name else {"dim": -1}
    got = getattr(torch.nn.functional, name)(padded, **options)
    cause = bf16cli.check(name, x, got=got[:, :length].bfloat16()).cause
    assert cause.id == "zero-padding"
    assert f"padded to {block}" in cause.message


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_eps_after_the_root_is_not_taken_for_another_eps(name):
    x = cast(normal((64, 512), scale=0.01))
    centred = x - x.mean(-1, keepdims=True) * (name == "layer_norm")
    got = cast(centred / (np.sqrt(np.square(centred).mean(-1, keepdims=True)) + 1e-5))
    assert bf16cli.check(name, x, got=got).cause.id == "misplaced-eps"


def test_an_unexplained_norm_asks_for_its_weight():
    x, weight = cast(normal((8, 64))), cast(1 + normal(64, 1, 0.3))
    cause = bf16cli.check("rms_norm", x, got=cast(rms_norm(x, 64) * weight)).cause
    assert (cause.id, "`weight`" in cause.message) == ("unexplained", True)
    with pytest.raises(bf16cli.InputError, match="Name the others: `weight`"):
        bf16cli.check("rms_norm", x, weight, got=x)
