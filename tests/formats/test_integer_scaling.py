"""Casts to integers and NF4, against what their libraries gave and against a plain loop."""

import pickle

import numpy as np
import pytest
from support import FORMATS, assert_same, finding_ids, normal

import bf16cli
from bf16cli.formats.scaled import SCALED_INTEGER_FORMATS, find_any_format
from bf16cli.tensors import tiling

RECORDED = np.load(FORMATS / "integers.npz")
NAMES = [fmt.name for fmt in SCALED_INTEGER_FORMATS]


@pytest.mark.parametrize("name", [name for name in RECORDED if name != "x"])
def test_a_cast_equals_its_library_to_the_bit(name):
    assert_same(bf16cli.cast(RECORDED["x"], name), RECORDED[name])


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_gguf_types_equal_the_package_on_bf16_weights_with_ties(name):
    gguf = pytest.importorskip("gguf")
    x = bf16cli.cast(normal((512, 256), scale=0.02))
    kind = gguf.GGMLQuantizationType[name.upper()]
    assert_same(bf16cli.cast(x, name), gguf.dequantize(gguf.quantize(x, kind), kind))


def group_by_group(x, width, size, has_zero_point):
    low, high = np.float32(-(2 ** (width - 1))), np.float32(2 ** (width - 1) - 1)
    rows = x.reshape(-1, x.shape[-1]) if size else x.reshape(1, -1)
    result, size = np.empty_like(rows), size or x.size
    for row, out in zip(rows, result, strict=True):
        for start in range(0, row.size, size):
            group = row[start : start + size]
            least, most = min(group.min(), np.float32(0)), max(group.max(), np.float32(0))
            scale = (most - least if has_zero_point else 2 * max(most, -least)) / (high - low)
            zero = np.rint(np.clip(low - least / scale, low, high)) * has_zero_point
            codes = np.rint(np.clip(group / scale + zero, low, high))
            out[start : start + size] = (codes - zero) * scale
    return result.reshape(x.shape)


@pytest.mark.parametrize("sign", ["", "u"])
@pytest.mark.parametrize(
    ("width", "extent", "size"),
    [(2, "g7", 7), (3, "g128", 128), (8, "row", 10**6), (6, "tensor", None), (12, "g300", 300)],
)
@pytest.mark.parametrize("shape", [(700,), (131, 3), (2, 5, 33), (3, 600)])
def test_any_width_and_group_in_any_pieces(monkeypatch, sign, width, extent, size, shape):
    monkeypatch.setattr(tiling, "CHUNK", 512)
    monkeypatch.setattr("bf16cli.commands.scan.measure.TASK", 1000)
    x, name = normal(shape) + 0.5, f"{sign}int{width}_{extent}"
    expected = group_by_group(x, width, size, bool(sign))
    np.testing.assert_array_equal(bf16cli.cast(x, name), expected)
    total = bf16cli.scan(x, dtype=name, threads=2).total
    assert total.rel_l2 == pytest.approx(np.linalg.norm(expected - x) / np.linalg.norm(x), 1e-5)
    assert total.clipped == 0


def test_bits_count_the_scales_and_the_zero_points():
    reports = bf16cli.scan(normal((4, 4, 256)), dtype=NAMES)
    bits = [reports[name].total.bits_per_weight for name in NAMES]
    assert bits == [8.125, 5, 4 + 36 / 128, 4.5, 8.5, 4.5]


@pytest.mark.parametrize("name", [*NAMES, "uint4_g16", "int4_row", "int3_g128", "int2_g128"])
def test_normal_weights_have_no_finding(name):
    assert not bf16cli.scan(normal((4, 16, 512)), dtype=name).findings


@pytest.mark.parametrize("name", [*NAMES, "uint8_row"])
def test_zeros_stay_zeros_and_nothing_is_lost_in_silence(bf16, name):
    assert not bf16cli.cast(np.zeros((3, 40)), name).any()
    for spoiler in (np.nan, np.inf, -np.inf):
        spoiled = np.array([1, 2, spoiler], np.float32)
        assert np.isnan(bf16cli.cast(spoiled, name)).all()
        assert {row["value"] for row in bf16.json("encode 1 2", spoiler, "--dtype", name)} == {
            "nan"
        }
    assert "Nothing was written" in bf16.error("convert", spoiled, "o.npy --dtype", name)
    saturated = bf16cli.cast([1, np.inf, -np.inf], name, overflow="saturate")
    assert np.isfinite(saturated).all() and saturated[1] > 4e5 and saturated[2] < -4e5


def test_a_scale_that_leaves_f16_is_not_blamed_on_outliers():
    for scale, finding in ((1e-9, "underflow"), (1e8, "overflow")):
        report = bf16cli.scan(normal(256, scale=scale), dtype="q8_0").to_dict()
        assert finding in finding_ids(report) and "outliers" not in finding_ids(report)


@pytest.mark.parametrize("name", NAMES)
def test_rounding_modes_apply_to_the_elements(name):
    x = np.tile(np.array([-4, 3, 1.21, -0.71, 0.1, *[0] * 123], np.float32), (2000, 1))
    up, down, cut = (bf16cli.cast(x[0], name, rounding=m)[2:] for m in ("up", "down", "truncate"))
    # The scale of q4_0 has the other sign than the largest value, which here makes it positive.
    assert (down[:3] < x[0, 2:5]).all() and (x[0, 2:5] < up[:3]).all()
    np.testing.assert_array_equal(cut, np.where(x[0, 2:] < 0, up, down))
    assert not up[3:].any() and not down[3:].any()
    drawn = bf16cli.cast(x, name, rounding="stochastic")
    assert drawn.mean(axis=0)[2:6] == pytest.approx(x[0, 2:6], abs=0.03)


def test_encode_gives_the_codes_and_the_zero_point(bf16):
    rows = bf16.json("encode --dtype uint4_g32 -1 0 0.3 2.75")
    assert [(r["bits"], r["element"]) for r in rows] == [
        ("0x0", 0),
        ("0x4", 4),
        ("0x5", 5),
        ("0xF", 15),
    ]
    assert {(r["scale"], r["zero_point"]) for r in rows} == {(0.25, 4)}
    rows = bf16.json("encode --dtype q4_0 8 -8 1")
    assert [(r["value"], r["clipped"]) for r in rows] == [(8, False), (-7, True), (1, False)]
    x = normal(70)
    for name in (*NAMES, "int12_row"):
        assert bf16("round 0 1 -3 --dtype", name).status == 0
        piped = bf16("encode --plain --dtype", name, stdin="\n".join(map(repr, x.tolist()))).out
        assert_same(np.array(piped.split(), float), bf16cli.cast(x, name))


@pytest.mark.parametrize("name", NAMES)
def test_ops_and_updates_take_them(name):
    x = normal((8, 128))
    error = np.abs(np.maximum(bf16cli.cast(x, name), 0) - np.maximum(x, 0)).max()
    assert bf16cli.op("relu", x, dtype=name).abs_error.max == pytest.approx(error)
    stuck = [bf16cli.scan(x, dtype=name, update=step).total.stuck for step in (1e-5, 10)]
    assert stuck == [x.size, 0]
    fmt = find_any_format(name)
    assert pickle.loads(pickle.dumps(fmt)) == fmt


@pytest.mark.parametrize(
    "name", ["int4", "int8", "int1_row", "int17_g32", "int4_g0", "uint4_g70000"]
)
def test_a_name_that_will_not_do_is_told_the_pattern(bf16, name):
    assert "int4_g32" in bf16.error("scan 1,2 --dtype", name)
