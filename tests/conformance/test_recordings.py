"""Every recorded table, on every finite input. The sign of a zero is not compared."""

import numpy as np
import pytest
from support import RECORDINGS, every_value, from_bits, steps_apart

from bf16cli.ops import catalogue


def keys(name):
    with np.load(RECORDINGS / name) as tables:
        # soft_relu divides by alpha, so alpha = 0 is refused.
        return [key for key in tables if not (key.startswith("soft_relu") and "a=0|" in key)]


def recorded(name, key, dtype):
    with np.load(RECORDINGS / name) as tables:
        return from_bits(np.cumsum(tables[key], dtype=np.uint16), dtype)


def onednn_command(key):
    name, direction, *rest = key.split("|")
    fields = dict(field.split("=") for field in rest if "=" in field)
    words = [f"--{p} {fields[p[0]]}" for p in catalogue.lookup(name).parameters]
    words += [f"--backward --grad {fields['dd']}"] if direction == "bwd" else []
    return f"eltwise_{name} all {' '.join(words)}"


def differences(bf16, file, key, dtype):
    ours = bf16.results("op", onednn_command(key), "--dtype", dtype)
    return steps_apart(ours, recorded(file, key, dtype), dtype)[np.isfinite(every_value(dtype))]


@pytest.mark.parametrize("key", keys("onednn_bf16_ref.npz"))
def test_onednn_bf16(bf16, key):
    steps = differences(bf16, "onednn_bf16_ref.npz", key, "bf16")
    assert steps.sum() <= (1 if key.startswith("mish|bwd") else 0)


@pytest.mark.parametrize("key", keys("onednn_f16_via_f32_ref.npz"))
def test_onednn_f16(bf16, key):
    steps = differences(bf16, "onednn_f16_via_f32_ref.npz", key, "f16")
    assert steps.max() <= 1
    assert steps.sum() <= 3


@pytest.mark.parametrize("key", keys("onednn_int8.npz"))
def test_onednn_integers(bf16, key):
    dtype = key[-2:]
    with np.load(RECORDINGS / "onednn_int8.npz") as tables:
        expected = tables[key].view(np.uint8 if dtype == "u8" else np.int8)
    np.testing.assert_array_equal(
        bf16.results("op", onednn_command(key), "--dtype", dtype), expected
    )


@pytest.mark.parametrize("key", keys("torch_bce.npz"))
def test_pytorch_losses(bf16, key):
    loss, direction, dtype, target, *pos_weight = key.split("|")
    expected, inputs = recorded("torch_bce.npz", key, dtype), every_value(dtype)
    options = f"--dtype {dtype} --reduction none" + " --backward" * (direction == "bwd")
    if loss == "bce":
        inputs = np.append(inputs[: expected.size - 1], np.float32(-0.0))
    elif pos_weight != ["pw=None"]:
        options += f" --pos-weight {pos_weight[0][3:]}"
    ours = bf16.results(
        "op", "bce" if loss == "bce" else "bce_with_logits", inputs, target[2:], options
    )
    np.testing.assert_array_equal(ours[np.isfinite(inputs)], expected[np.isfinite(inputs)])


@pytest.mark.parametrize(
    ("key", "at", "is_fault"),
    [
        ("elu|fwd|a=1|b=0", -1e-8, lambda y: y == 0),
        ("soft_relu|fwd|a=1|b=0", -20, lambda y: y < 0),
        ("gelu_erf|fwd|a=0|b=0", 2e38, np.isinf),
    ],
)
def test_check_locates_the_faults_of_onednns_jit_kernel(bf16, key, at, is_fault):
    got = recorded("onednn_bf16_jit.npz", key, "bf16")
    near = (every_value() >= at - 0.1 * abs(at)) & (every_value() <= at + 0.1 * abs(at))
    assert is_fault(got[near]).any()
    report = bf16.json("check", onednn_command(key), "--got", got, "--strict", status=1)
    assert any(region["low"] <= at <= region["high"] for region in report["regions"])
    assert report["cause"]["id"] == "f32-formula"
    assert bool(report["wrong_sign"]) == key.startswith("soft_relu")
