"""Casts to the scaled formats, against what other libraries gave and against a plain loop."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from support import FORMATS, assert_same, cast, finding_ids, normal

import bf16cli
from bf16cli.formats.elements import E5M2, F16
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import SCALED_FLOAT_FORMATS, Rule, ScaledFormat, find_any_format
from bf16cli.tensors import tiling
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.scaling import Scaling

MX, NVFP4, FP8 = (np.load(FORMATS / f"{name}.npz") for name in ("mx", "nvfp4", "fp8"))
NAMES = [fmt.name for fmt in SCALED_FLOAT_FORMATS]


def cases(recorded, *left_out):
    keys = [key.removesuffix(".expected") for key in recorded if key.endswith(".expected")]
    return [key for key in keys if not any(part in key for part in left_out)]


# Left out: a rule that rounds to one bit, and ties toward zero.
@pytest.mark.parametrize("case", cases(MX, "even1", "mxfp4_e2m1.rceil.nvidia"))
def test_mx_equals_the_recordings(case):
    name, rule, library, data = case.split(".")
    x, expected = MX[f"input.{data}"], MX[f"{case}.expected"]
    ours = bf16cli.cast(x, name, scale_rule=rule)
    is_sound = np.ones(len(x), bool)
    if (library, data) == ("torchao", "extremes"):
        # At the smallest scale it halves or zeroes values. The gfloat cases cover those rows.
        is_sound = MX[f"{case}.scale"].ravel() != 0
    if (rule, data) == ("rceil", "edges"):
        # Its log2 in f32 can miss a boundary, and then it clips.
        top = find_any_format(name).element.max_value
        scales = 2.0 ** (MX[f"{case}.scale"].ravel().astype(int) - 127)
        is_sound = np.abs(x).max(axis=1) <= top * scales
    assert is_sound.any()
    np.testing.assert_array_equal(ours[is_sound], expected[is_sound])


@pytest.mark.parametrize("data", ["main", "bf16", "ties", "small"])
def test_nvfp4_equals_modelopt(data):
    expected = NVFP4[f"nvfp4.nvidia-modelopt.{data}.expected"]
    np.testing.assert_array_equal(bf16cli.cast(NVFP4[f"input.{data}"], "nvfp4"), expected)


# transformers multiplies by a reciprocal, which moves the last bit.
@pytest.mark.parametrize("case", cases(FP8, "transformers"))
def test_scaled_fp8_equals_the_recordings(case):
    element, extent, _, data = case.split(".")
    fmt = find_any_format(f"fp8_{extent.removesuffix('128')}")
    fmt = replace(fmt, element=E5M2) if element == "fp8_e5m2" else fmt
    x = FP8[f"input.{data}"]
    ours = Scaling(as_tensor("x", x), fmt, NEAREST).result().values(0, x.size)
    # torchao makes a block of zeros NaN.
    np.testing.assert_array_equal(ours, np.nan_to_num(FP8[f"{case}.expected"]).ravel())


def block_by_block(x, name):
    """The definition, with ml_dtypes for every rounding."""
    fmt, largest = find_any_format(name), np.abs(x).max()
    top = np.float32(fmt.element.max_value)
    matrices = (
        x.reshape(1, 1, -1) if name == "fp8_tensor" else x.reshape(-1, *np.atleast_2d(x).shape[-2:])
    )
    height, width = (min(extent, x.size) for extent in fmt.block)
    result, clipped = np.zeros_like(matrices), 0
    steps = zip(matrices.shape, (1, height, width), strict=True)
    for matrix, row, column in product(*(range(0, size, step) for size, step in steps)):
        box = matrix, slice(row, row + height), slice(column, column + width)
        size = np.abs(matrices[box]).max()
        if fmt.is_mx:
            scale = np.float32(2 ** (np.floor(np.log2(float(size))) - np.floor(np.log2(top))))
        elif name == "nvfp4":
            factor = largest / np.float32(2688)
            scale = cast(np.clip(size / (top * factor), 2**-9, 448), "e4m3") * factor
        else:
            scale = size / top
        result[box] = cast(np.clip(matrices[box] / scale, -top, top), fmt.element.name) * scale
        clipped += size / scale > top * (1 + 1e-6)
    return result.reshape(x.shape), clipped


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(), (700,), (131, 3), (2, 130, 33), (3, 600)])
def test_ragged_blocks_in_any_pieces_equal_the_definition(monkeypatch, name, shape):
    monkeypatch.setattr(tiling, "CHUNK", 256)
    monkeypatch.setattr("bf16cli.commands.scan.measure.TASK", 1000)
    count = int(np.prod(shape))
    x = (normal(count) * np.exp(2 * normal(count, 1))).reshape(shape)
    expected, clipped_blocks = block_by_block(x, name)
    assert_same(bf16cli.cast(x, name), expected)
    total = bf16cli.scan(x, dtype=name, threads=2).total
    assert total.rel_l2 == pytest.approx(np.linalg.norm(expected - x) / np.linalg.norm(x), 1e-5)
    assert (total.underflow, total.clipped_blocks) == (np.sum(expected == 0), clipped_blocks)
    assert (total.min, total.max) == (x.min(), x.max())


@pytest.mark.parametrize("name", NAMES)
def test_zeros_stay_zeros_and_nothing_is_lost_in_silence(bf16, name):
    assert_same(bf16cli.cast(np.zeros((3, 40)), name), np.zeros((3, 40)))
    spoiled = np.array([1, 2, np.nan], np.float32)
    assert np.isnan(bf16cli.cast(spoiled, name)).all()
    report = bf16.json("scan", spoiled, "--dtype", name)
    assert (report["total"]["overflow"], report["total"]["rel_l2"]) == (2, "inf")
    assert "Nothing was written" in bf16.error("convert", spoiled, "o.npy --dtype", name)
    saturated = bf16cli.cast([1, np.inf, -np.inf], name, overflow="saturate")
    assert 1e38 < saturated[1] == -saturated[2] < np.inf


def test_stochastic_elements_are_unbiased_and_the_scan_measures_that_cast():
    x = np.tile(np.array([4, 1.2, *[0.1] * 30], np.float32), (3000, 1))
    rounded = bf16cli.cast(x, "mxfp4", rounding="stochastic")
    assert rounded.mean(axis=0)[:3] == pytest.approx([4, 1.2, 0.1], abs=0.015)
    total = bf16cli.scan(x, dtype="mxfp4", rounding="stochastic").total
    assert total.underflow == np.sum(rounded == 0)


def test_encode_shows_the_scale_the_elements_and_what_is_clipped(bf16):
    rows = bf16.json("encode --dtype mxfp4 0.04 -0.6 2.2 14")
    assert [(r["scale"], r["scale_bits"]) for r in rows] == [(2, "0x80")] * 4
    assert [(r["bits"], r["value"], r["clipped"]) for r in rows] == [
        ("0x0", 0, False),
        ("0x9", -1, False),
        ("0x2", 2, False),
        ("0x7", 12, True),
    ]
    assert "1 clipped" in bf16("encode --dtype mxfp4 0.04 -0.6 2.2 14").out
    x = normal(70)
    for name in NAMES:
        piped = bf16("encode --plain --dtype", name, stdin="\n".join(map(repr, x.tolist()))).out
        assert_same(np.array(piped.split(), float), bf16cli.cast(x, name))


def test_a_scaled_cast_is_written_as_values_only(bf16):
    x = normal(64)
    assert bf16("convert", x, "o.npy --dtype nvfp4").status == 0
    assert_same(np.load("o.npy"), bf16cli.cast(x, "nvfp4"))
    for output in ("o.safetensors", "o.bin", "o.npy@f32", "folder/"):
        assert "as values" in bf16.error("convert", x, output, "--dtype nvfp4")
    assert "MX formats" in bf16.error("scan", x, "--dtype nvfp4 --scale-rule ceil")


def test_an_outlier_is_named_though_it_hides_in_the_norm(bf16):
    plain = normal(4096).reshape(64, 64)
    spiky = plain.copy()
    spiky[:, 5] = 256
    reports = bf16cli.scan({"plain": plain, "spiky": spiky}, dtype="mxfp8,mxfp4")
    rows = {row.name: row for row in reports["mxfp4"].tensors}
    assert (rows["plain"].cause, rows["spiky"].cause) == (None, "outliers")
    assert (rows["spiky"].crushed, rows["spiky"].outlier) == (64 * 31, 256)
    assert "outliers" not in finding_ids(reports["mxfp8"].to_dict())
    assert str(reports).index("spiky") < str(reports).index("plain")


def test_a_new_format_may_keep_its_scales_in_f16():
    fmt = ScaledFormat("new", E5M2, F16, (1, 8), Rule.RATIO)
    x = normal((6, 8), scale=1000)
    scales = cast(np.abs(x).max(axis=1, keepdims=True) / np.float32(57344), "f16")
    expected = cast((x / scales).clip(-57344, 57344), "e5m2") * scales
    ours = Scaling(as_tensor("x", x), fmt, NEAREST).result().values(0, x.size)
    assert_same(ours, expected.ravel())
