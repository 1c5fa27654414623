import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, cast, every_value, normal


@pytest.mark.parametrize(
    ("text", "bits"),
    [
        ("3.14", "0x4049"),
        ("-1e-3", "0xBA83"),
        ("-.5", "0xBF00"),
        ("1/3", "0x3EAB"),
        ("-0x1p3", "0xC100"),
        ("0x1.8P1", "0x4040"),
        ("-0", "0x8000"),
        ("-inf", "0xFF80"),
        ("Infinity", "0x7F80"),
        ("-nan", "0x7FC0"),
        ("1e999999999999", "0x7F80"),
        ("-1e-999999999999", "0x8000"),
        ("\N{MINUS SIGN}2", "0xC000"),
        ("1.5f", "0x3FC0"),
    ],
)
def test_encode_reads(bf16, text, bits):
    assert bf16("encode", [text]).out == f"{bits}\n"
    assert bf16("encode", stdin=f"{text}\n" * 2500).out == f"{bits}\n" * 2500
    assert bf16.json("encode", [text])[0]["bits"] == bf16.json("round", [text])[0]["bits"] == bits


@pytest.mark.parametrize(
    "words",
    [
        "0x4049",
        "4049",
        "0b0100000001001001",
        "0100000001001001",
        "0_10000000_1001001",
        "'0 10000000 1001001'",
        "0 10000000 1001001",
        "'0100 0000 0100 1001'",
        '"16\'h4049"',
        "--decimal 16457",
    ],
)
def test_decode_reads(bf16, words):
    assert bf16("decode", words).out == "3.140625\n"


@pytest.mark.parametrize("offset", ["0000000", "000000", "00000000:", "0000020"])
def test_the_offsets_of_a_dump_are_not_decoded(bf16, offset):
    assert offset.strip(":") in bf16.error("decode", stdin=f"{offset} 4049 bdcd\n")
    assert bf16("decode", stdin="00004049 00003f80").out == "3.140625\n1.0\n"


def test_a_dash_is_stdin(bf16):
    assert bf16("decode -", stdin="4049").out == "3.140625\n"
    assert bf16("encode -", stdin="3.14").out == "0x4049\n"


def test_four_digits_are_always_hex(bf16):
    assert [record["bits"] for record in bf16.json("decode 0b10 1010 0b1")] == [
        "0x0B10",
        "0x1010",
        "0x0001",
    ]
    assert bf16("decode --decimal -16947").out == "-0.10009765625\n"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_pattern_survives_decode_then_encode(bf16, dtype):
    values = every_value(dtype)
    words = "".join(
        f"0x{bits:0{2 if values.size == 256 else 4}X}\n"
        for bits in np.flatnonzero(~np.isnan(values))
    )
    decoded = bf16("decode --dtype", dtype, stdin=words).out
    assert list(map(float, decoded.split())) == values[~np.isnan(values)].tolist()
    assert bf16("encode --dtype", dtype, stdin=decoded).out == words
    assert bf16("encode --rounding truncate --dtype", dtype, stdin=decoded).out == words


def test_a_stream_equals_ml_dtypes(bf16):
    values = normal(100_000)
    lines = bf16("encode", stdin="\n".join(map(repr, values.tolist()))).out.split()
    assert [int(line, 16) for line in lines] == (cast(values).view(np.uint32) >> 16).tolist()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_stream_as_windows_writes_it(bf16, encoding):
    assert (
        bf16("encode", stdin="1\r\n\r\n2, 3 # three\r\n".encode(encoding)).out
        == "0x3F80\n0x4000\n0x4040\n"
    )


def test_a_stream_answers_up_to_its_fault(bf16):
    ran = bf16("encode", stdin="1\n2\nthree\n4\n")
    assert (ran.status, ran.out) == (2, "0x3F80\n0x4000\n")
    assert "stdin, line 3: 'three' is not a number" in ran.err


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("encode 0x4049", "bf16 decode 0x4049"),
        ("encode 1/0", "not a number"),
        ("encode 1.2.3", "not a number"),
        ("encode 0,9", "ambiguous"),
        ("encode " + "1" * 3000, "too long"),
        ("encode 1 --jsno", "No such option"),
        ("encode 1 -x", "No such option"),
        ("encode 1 --dtype", "needs a value"),
        ("encode 1 --dtype u8", "Choose from"),
        ("encode 1 --table --json", "Choose one"),
        ("decode 3.14", "bf16 encode 3.14"),
        ("decode 16457", "--decimal"),
        ("decode 0x4048F5C3", "--dtype f32"),
        ("decode --decimal 65536", "-32768 to 65535"),
    ],
    ids=lambda value: value[:30],
)
def test_refusals(bf16, command, cause):
    assert cause in bf16.error(command)


def test_json_contract(bf16):
    decoded = {
        "input": "0x4049",
        "bits": "0x4049",
        "value": 3.140625,
        "sign": 0,
        "exponent": 128,
        "fraction": 73,
        "class": "normal",
        "previous": 3.125,
        "next": 3.15625,
        "spacing": 0.015625,
    }
    assert bf16.json("decode 0x4049") == [decoded]
    errors = {
        "abs_error": 0.000625,
        "rel_error": 1 / 5024,
        "ulp_error": 0.04,
        "via_f32_bits": "0x4049",
    }
    assert bf16.json("encode 3.14")[0].items() >= (decoded | errors | {"input": "3.14"}).items()
    steps = {
        "f32_bits": "0x4048F5C3",
        "lsb": 0,
        "bias": "0x7FFF",
        "sum": "0x404975C2",
        "direction": "up",
    }
    assert bf16.json("round 3.14")[0].items() >= steps.items()
    assert (
        bf16.json("round 3.14 --dtype f16")[0].items()
        >= dict.fromkeys(("lsb", "bias", "sum")).items()
    )
    classes = [record["class"] for record in bf16.json("decode 8000 0001 7F80 7FC0 7FA0")]
    assert classes == ["zero", "subnormal", "infinity", "quiet-nan", "signaling-nan"]
    assert bf16.json("decode", stdin="") == []


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ("1.001", "below half"),
        ("3.14", "above half"),
        ("257", "a tie, which goes to the even neighbour"),
        ("3.4e38", "Overflow"),
        ("nan", "NaN is tested first"),
        ("1", "exact"),
        ("3e-39 --ftz", "flushes"),
        ("-257.5", "-258 probability 75%"),
    ],
)
def test_round_says_why(bf16, words, why):
    assert why in bf16("round", words).words


@pytest.mark.parametrize("dtype", [*DTYPES, "f32"])
def test_limits_equal_ml_dtypes(bf16, dtype):
    ours, theirs = (
        bf16.json("limits --dtype all")[dtype],
        ml_dtypes.finfo(DTYPES.get(dtype, np.float32)),
    )
    names = {
        "max": "max",
        "lowest": "min",
        "min": "tiny",
        "epsilon": "eps",
        "denorm_min": "smallest_subnormal",
    }
    assert {n: ours[n]["value"] for n in names} == {
        n: float(getattr(theirs, m)) for n, m in names.items()
    }
    assert (ours["digits"], ours["max_exponent"]) == (theirs.nmant + 1, theirs.maxexp)


def test_limits_of_bf16(bf16):
    limits = bf16.json("limits")["bf16"]
    bits = {
        "round_error": "0x3F00",
        "infinity": "0x7F80",
        "quiet_nan": "0x7FC0",
        "signaling_nan": "0x7FA0",
    }
    assert {name: limits[name]["bits"] for name in bits} == bits
    numbers = {
        "digits10": 2,
        "max_digits10": 4,
        "min_exponent": -125,
        "min_exponent10": -37,
        "max_exponent10": 38,
    }
    assert (
        limits.items() >= (numbers | {"integers_up_to": 256, "rounds_to_one": 0.998046875}).items()
    )
    assert list(bf16.json("limits --dtype float16,e4m3 --dtype bfloat16")) == [
        "f16",
        "e4m3",
        "bf16",
    ]


@given(
    st.floats().map(repr) | st.text("0123456789.e-x/pbf_' ", max_size=12),
    st.sampled_from(["encode --table", "round", "decode --table"]),
    st.sampled_from([*DTYPES, "f32"]),
)
def test_any_operand_gives_a_screen_or_a_clear_error(bf16, text, command, dtype):
    assert bf16(command, "--dtype", dtype, "--", [text]).status in (0, 2)


@pytest.mark.parametrize("word", ["12345", "4048F5C3"])
def test_advice_on_from_bits_names_an_option_that_helps(bf16, word):
    assert "use --from-bits f32" in bf16.error("encode --from-bits bf16", word)
    assert bf16("encode --from-bits f32", word).status == 0
