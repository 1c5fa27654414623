import math
from fractions import Fraction

import gfloat
import gfloat.formats
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same, cast, every_value

from bf16cli.formats.arrays import round_array
from bf16cli.formats.elements import BF16, F32, find_format
from bf16cli.formats.encoding import all_values, from_bits, to_bits
from bf16cli.formats.parsing import parse_number
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.formats.scalar import Number, encode

ORACLES = {
    "bf16": gfloat.formats.format_info_bfloat16,
    "f16": gfloat.formats.format_info_binary16,
    "e4m3": gfloat.formats.format_info_ocp_e4m3,
    "e5m2": gfloat.formats.format_info_ocp_e5m2,
    "f32": gfloat.formats.format_info_binary32,
}
MODES = {
    Mode.NEAREST_EVEN: gfloat.RoundMode.TiesToEven,
    Mode.NEAREST_AWAY: gfloat.RoundMode.TiesToAway,
    Mode.TRUNCATE: gfloat.RoundMode.TowardZero,
    Mode.UP: gfloat.RoundMode.TowardPositive,
    Mode.DOWN: gfloat.RoundMode.TowardNegative,
}
each_format = pytest.mark.parametrize("fmt", [*map(find_format, DTYPES)], ids=lambda fmt: fmt.name)


def scalar_round(value, fmt, rounding, position=0):
    return fmt.value(encode(Number.of(value), fmt, rounding, position))


def critical_values(fmt, dtype):
    """Every value, every midpoint, the neighbours of both, and what lies past the range."""
    values = np.unique(np.abs(every_value(fmt.name))).astype(np.float64)
    values = values[np.isfinite(values)]
    ladder = np.append(values, 2 * values[-1] - values[-2])
    with np.errstate(over="ignore"):
        points = np.concatenate([ladder, (ladder[1:] + ladder[:-1]) / 2, [3e38, np.inf]]).astype(
            dtype
        )
        points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0)])
    return np.concatenate([points, -points, np.array([np.nan], dtype)])


@each_format
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arrays_agree_with_gfloat(fmt, mode, dtype):
    points = critical_values(fmt, dtype)
    with np.errstate(all="ignore"):
        expected = gfloat.round_ndarray(ORACLES[fmt.name], points.astype(np.float64), MODES[mode])
    assert_same(round_array(points, fmt, Rounding(mode)), expected)


@each_format
@pytest.mark.parametrize("mode", Mode)
@pytest.mark.parametrize("ftz", [False, True])
def test_scalars_agree_with_arrays(fmt, mode, ftz):
    points = critical_values(fmt, np.float64)
    points = np.concatenate(
        [points[:: 1 + points.size // 3000], points[np.abs(points) >= fmt.max_value]]
    )
    rounding = Rounding(mode, seed=5, ftz=ftz)
    ours = [scalar_round(value, fmt, rounding, n) for n, value in enumerate(points.tolist())]
    assert_same(ours, round_array(points, fmt, rounding))


@given(st.floats(allow_nan=False, min_value=-1e60, max_value=1e60), st.sampled_from(list(MODES)))
def test_f32_scalars_agree_with_gfloat(value, mode):
    assert scalar_round(value, F32, Rounding(mode)) == gfloat.round_float(
        ORACLES["f32"], value, MODES[mode]
    )


@pytest.mark.parametrize("lower", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_upper_half_equals_ml_dtypes(lower):
    values = (np.arange(1 << 16, dtype=np.uint32) << 16 | lower).view(np.float32)
    assert_same(round_array(values, BF16), cast(values))
    assert_same([scalar_round(v, BF16, Rounding()) for v in values.tolist()], cast(values))


@each_format
def test_patterns_mean_what_ml_dtypes_says(fmt):
    expected = every_value(fmt.name)
    assert_same(all_values(fmt), expected)
    assert_same([fmt.value(bits) for bits in range(expected.size)], expected)
    numbers = expected[~np.isnan(expected)]
    assert to_bits(numbers, fmt).tobytes() == numbers.astype(DTYPES[fmt.name]).tobytes()
    assert_same(from_bits(to_bits(numbers, fmt), fmt), numbers)


@pytest.mark.parametrize(
    ("text", "once", "via_f32"),
    [
        ("1.00390626", 0x3F81, 0x3F80),
        ("1.0117187499", 0x3F81, 0x3F82),
        ("3.3961775e38", 0x7F7F, 0x7F80),
        ("4.5917749e-41", 0x0001, 0x0000),
        ("16842753", 0x4B81, 0x4B80),
        ("1.003906250000000000001", 0x3F81, 0x3F80),
    ],
)
def test_wide_input_is_rounded_once(bf16, text, once, via_f32):
    for option, bits in (("", once), ("--via-f32", via_f32)):
        assert encode(parse_number(text), BF16, Rounding(via_f32=bool(option))) == bits
        assert bf16("convert - x.hex --force --overflow allow", option, stdin=text).status == 0
        with open("x.hex") as written:
            assert written.read() == f"{bits:04X}\n"
        assert bf16("encode", option, stdin=f"{text}\n" * 3000).out == f"0x{bits:04X}\n" * 3000


def test_a_large_integer_is_rounded_once(bf16):
    above_tie = 2**60 + 2**52 + 1
    assert bf16("convert", np.array([above_tie, -above_tie, 2**60 + 2**52]), "out.npy").status == 0
    assert np.load("out.npy").tolist() == [2**60 + 2**53, -(2**60 + 2**53), 2**60]


@each_format
def test_stochastic_rounding_is_unbiased_and_seeded(fmt):
    count, value = 200_000, 1 + 0.3 * fmt.epsilon
    values = np.full(count, -value)
    first, again, other = (
        round_array(values, fmt, Rounding(Mode.STOCHASTIC, s)) for s in (1, 1, 2)
    )
    assert set(first.tolist()) == {-1, -1 - fmt.epsilon}
    assert abs(np.mean(first < -1) - 0.3) < 4 * math.sqrt(0.21 / count)
    assert_same(first, again)
    assert np.mean(first != other) == pytest.approx(0.42, abs=0.01)
    assert_same(
        round_array(values[777:], fmt, Rounding(Mode.STOCHASTIC, 1), start=777), first[777:]
    )


@given(st.fractions(min_value=Fraction(1, 10**45), max_value=10**38))
def test_nearest_is_nearest(size):
    bits = encode(Number(False, *size.as_integer_ratio()), BF16)
    error = abs(Fraction(BF16.value(bits)) - size)
    assert all(error <= abs(Fraction(BF16.value(b)) - size) for b in (max(bits - 1, 0), bits + 1))


def test_f64_beside_every_tie_rounds_once():
    ties = (np.arange(0x7F80, dtype=np.uint32) << 16 | 0x8000).view(np.float32).astype(float)
    below, above = (np.arange(0x7F80, dtype=np.uint32) + n << 16 for n in (0, 1))
    rounded = round_array(np.stack([np.nextafter(ties, 0), np.nextafter(ties, np.inf)]).T, BF16)
    np.testing.assert_array_equal(rounded.view(np.uint32), np.stack([below, above]).T)
