"""The rarer element formats, and any eXmY, on every pattern against ml_dtypes and gfloat."""

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
from formats.test_rounding import MODES
from support import ALL_DTYPES, DTYPES, FORMATS, assert_same, cast, every_value, normal

import bf16cli
from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import BF16, F32, FLOAT_FORMATS, TF32, find_format
from bf16cli.formats.encoding import all_values, from_bits, ordinals, to_bits, word_type
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.scalar import Number, encode

RARER = [name for name in ALL_DTYPES if name not in DTYPES]


def declared(name, exponent, fraction, bias=None, fnuz=False):
    return gfloat.FormatInfo(
        name,
        k=1 + exponent + fraction,
        precision=fraction + 1,
        bias=bias or 2 ** (exponent - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Finite if fnuz else gfloat.Domain.Extended,
        has_nz=not fnuz,
        num_high_nans=0 if fnuz else 2**fraction - 1,
        has_subnormals=True,
        is_twos_complement=False,
    )


ORACLES = {
    "e2m1": gfloat.formats.format_info_ocp_e2m1,
    "e2m3": gfloat.formats.format_info_ocp_e2m3,
    "e3m2": gfloat.formats.format_info_ocp_e3m2,
    "e4m3fnuz": declared("e4m3fnuz", 4, 3, 8, fnuz=True),
    "e5m2fnuz": declared("e5m2fnuz", 5, 2, 16, fnuz=True),
    "tf32": declared("tf32", 8, 10),
    **{f"e{e}m{m}": declared("", e, m) for e, m in [(2, 2), (3, 4), (8, 1), (6, 9), (2, 14)]},
}


@pytest.mark.parametrize("name", RARER)
def test_values_and_rounding_equal_ml_dtypes(name):
    fmt, values = find_format(name), every_value(name)
    assert_same(all_values(fmt), values)
    numbers = values[~np.isnan(values)]
    assert to_bits(numbers, fmt).tobytes() == numbers.astype(ALL_DTYPES[name]).tobytes()
    x = every_value()
    x = x[~np.isnan(x) & ((np.abs(x) >= 2.0**-126) | (x == 0))]
    assert_same(round_array(x, fmt), cast(x, name))
    assert_same(
        [fmt.value(encode(Number.of(v), fmt)) for v in x[::16].tolist()], cast(x[::16], name)
    )


@pytest.mark.parametrize("name", ORACLES)
def test_every_pattern_and_every_tie_equal_gfloat(name):
    fmt, oracle = find_format(name), ORACLES[name]
    words = np.arange(1 << fmt.width, dtype=word_type(fmt))
    values = from_bits(words, fmt)
    with np.errstate(all="ignore"):
        assert_same(values, gfloat.decode_ndarray(oracle, words.astype(np.int64)))
    is_number = ~np.isnan(values)
    assert_same(to_bits(values, fmt)[is_number], words[is_number])
    ladder = np.unique(values[np.isfinite(values)])
    assert (np.diff(ordinals(ladder, fmt)) == 1).all()
    wide = np.append(ladder.astype(np.float64), [2 * fmt.max_value - float(ladder[-2])])
    ties = (wide[1:] + wide[:-1])[:: -1 - wide.size // 20_000] / 2
    points = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    for mode, theirs in MODES.items():
        with np.errstate(all="ignore"):
            expected = gfloat.round_ndarray(oracle, points, theirs, sat=not fmt.takes_nan)
        assert_same(round_array(points, fmt, Rounding(mode)), expected)
        few = slice(None, None, 1 + points.size // 300)
        scalars = [
            fmt.value(encode(Number.of(v), fmt, Rounding(mode))) for v in points[few].tolist()
        ]
        assert_same(scalars, expected[few])


def test_a_format_too_wide_to_list_still_has_its_patterns():
    fmt = find_format("e7m20")
    values = round_array(
        normal(5000) * np.float32(2.0) ** np.arange(-80, 70).repeat(34)[:5000].astype("f4"), fmt
    )
    words = to_bits(values, fmt)
    assert not fmt.has_table
    assert_same([fmt.value(word) for word in words.tolist()], values)
    assert_same(from_bits(words, fmt), values)


@pytest.mark.parametrize(
    ("key", "mode"), [("even", "nearest-even"), ("away", "nearest-away"), ("truncate", "truncate")]
)
def test_tf32_equals_its_recording(key, mode):
    recorded = np.load(FORMATS / "elements.npz")
    ours = bf16cli.cast(recorded["input.tf32"], "tf32", rounding=mode)
    assert_same(ours, recorded[f"tf32.{key}.gfloat.tf32.expected"])


def test_a_spelled_out_name_is_the_format_that_has_that_layout(bf16):
    assert [find_format(name) for name in ("e8m7", "e8m10", "e8m23")] == [BF16, TF32, F32]
    for name in ("e9m3", "e1m2", "e5m24"):
        assert "2 to 8 exponent bits" in bf16.error("encode 1 --dtype", name)


@pytest.mark.parametrize("command", ["encode nan", "scan 1,nan", "convert 1,nan -", "op abs nan"])
def test_nan_into_a_format_without_one_is_an_error(bf16, command):
    assert "e2m1 has no NaN" in bf16.error(command, "--dtype e2m1")


@pytest.mark.parametrize("name", [*RARER, "tf32", "e6m9"])
def test_every_command_agrees_on_a_cast(bf16, name):
    x = np.abs(normal(2100)) + np.float32(0.01)
    expected, text = bf16cli.cast(x, name), "".join(f"{v!r}\n" for v in x.astype(float).tolist())
    words = bf16("encode --dtype", name, stdin=text).out
    assert words.startswith(bf16("encode --dtype", name, text.split()[:9]).out)
    assert_same(np.array(bf16("decode --dtype", name, stdin=words).out.split(), float), expected)
    assert_same(bf16.results("op abs", x, "--dtype", name), expected)
    for output, operand in (("o.safetensors", ""), ("o.bin", f"@{name}"), ("o.hex", f"@{name}")):
        assert bf16("convert", x, output, "--dtype", name).status == 0
        assert_same(bf16cli.cast(output + operand, "f32"), expected)
    total = bf16.json("scan", x, "--dtype", name)["total"]
    assert total["rel_l2"] == pytest.approx(np.linalg.norm(expected - x) / np.linalg.norm(x), 1e-5)
    assert total["subnormal"] == np.sum((expected > 0) & (expected < find_format(name).min_normal))


def test_a_byte_of_two_elements_is_not_read_as_one(bf16):
    np.save("bytes.npy", np.array([1, 0x21], np.uint8))
    assert "does not fit the 4 bits" in bf16.error("scan bytes.npy@e2m1")


def test_limits_equal_ml_dtypes_and_fit_the_screen(bf16):
    for name in RARER:
        ours, theirs = bf16cli.limits(name), ml_dtypes.finfo(ALL_DTYPES[name])
        assert [ours.max.value, ours.lowest.value, ours.min.value, ours.denorm_min.value] == [
            *map(float, (theirs.max, theirs.min, theirs.smallest_normal, theirs.smallest_subnormal))
        ]
    screen = bf16("limits --dtype all").out
    assert max(map(len, screen.splitlines())) <= 80
    assert all(fmt.name in screen for fmt in FLOAT_FORMATS)


def test_round_tells_a_saturated_value_from_one_that_went_up():
    assert [bf16cli.round(v, dtype="e2m1").reason for v in (6.5, 7.3)] == ["below-half", "overflow"]


@pytest.mark.parametrize("name", ["e3m0", "e5m0"])
def test_without_a_fraction_the_tie_above_zero_goes_to_zero(name):
    fmt = find_format(name)
    tie, next_tie = fmt.min_positive / 2, 1.5 * fmt.min_positive
    expected = [0, 2 * fmt.min_positive]
    assert [record.value for record in bf16cli.encode(tie, next_tie, dtype=name)] == expected
    assert bf16cli.cast([tie, next_tie], name).tolist() == expected
    assert gfloat.round_float(declared(name, fmt.exponent_bits, 0), tie) == 0


def test_round_does_not_call_an_odd_pattern_even_or_a_nan_rounded(bf16):
    assert "no fraction bit to make even" in bf16("round 3 --dtype e8m0").words
    assert "rounded" not in bf16("round -1 0 --dtype e8m0").out
    past_the_end = bf16cli.round(1.5 * 2.0**127, dtype="e8m0", overflow="saturate")
    assert past_the_end.reason == "overflow"
