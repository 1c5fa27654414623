from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, cast, normal

from bf16cli.errors import InputError
from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions
from bf16cli.files.text import reader

VALUES = [0.9, -0.25, 1500.5, 3.0]


@pytest.fixture
def read(tmp_path):
    def read(content, suffix="", name="data.csv", encoding="utf-8", **options):
        (tmp_path / name).write_bytes(content.encode(encoding))
        tensor = Inputs(ReadOptions(**options)).tensor(f"{tmp_path / name}{suffix}")
        return tensor.values(0, tensor.count).reshape(tensor.shape).tolist()

    return read


TABLES = [
    "pred,label\n0.9,1\n-0.25,0\n1500.5,1\n3,0\n",
    "pred;label\n0,9;1\n-0,25;0\n1500,5;1\n3;0\n",
    "pred;label\n0,9;1\n-0,25;0\n1.500,5;1\n3;0\n",
    "sep=;\npred;label\n0.9;1\n-0.25;0\n1500.5;1\n3;0",
    "pred\tlabel\n0.9\t1\n-0.25\t0\n1500.5\t1\n3\t0\n",
    '"pred","label"\n"0.9","1"\n"-0.25","0"\n"1,500.5","1"\n"3","0"\n',
    '"pred","label"\n"0,9","1"\n"-0,25","0"\n"1500,5","1"\n"3","0"\n',
    "Results of run 7\n\npred,label\n0.9,1\n\n-0.25,0\n,\n1500.5,1\n3,0\n\n\n",
    "Results, 2024,\n,\npred,label\n0.9,1\n-0.25,0\n1500.5,1\n3,0\n",
    " PRED , LABEL \n 0.9 , TRUE \n -0.25 , FALSE \n 1.5005E+03 , TRUE \n +3 , FALSE \n",
    "pred,label,\n0.9,1,\n-0.25,0,\n1500.5,1,\n3,0,\n",
    '#TYPE System.Object\n"text","pred"\n"a, b",0.9\n"two\nlines",-0.25\nc,1500.5\nd,3\n',
    "\npred    label\n----    -----\n0.9     1\n-0.25   0\n1500.5  1\n3       0\n",
    "| pred | label |\n|---|---|\n| 0.9 | 1 |\n| -0.25 | 0 |\n| 1500.5 | 1 |\n| 3 | 0 |\n",
    "     pred  label\n0     0.9      1\n1   -0.25      0\n2  1500.5      1\n3       3      0\n",
    '{"pred": [0.9, -0.25, 1500.5, 3], "label": [1, 0, 1, 0], "note": "x"}',
    '{"pred": {"0": 0.9, "1": -0.25, "2": 1500.5, "3": 3}, "label": {"0": 1}}',
    '```json\n// run 7\n{"pred": [0.9, -0.25, 1500.5, 3], "label": [1, 0, 1, 0]}\n```\n',
    "|    | pred |\n|---:|-----:|\n|  0 | 0.9 |\n|  1 | -0.25 |\n|  2 | 1500.5 |\n|  3 | 3 |\n",
    'pred,ids\n0.9,"[1, 2]"\n-0.25,"[3]"\n1500.5,"[]"\n3,"[4, 5]"\n',
    '[{"pred": 0.9}, {"pred": -0.25}, {"pred": 1500.5}, {"pred": 3}]',
    '{"pred": 0.9, "n": 1}\n{"pred": -0.25}\n\n{"pred": 1500.5}\n{"pred": 3}\n',
]
COLUMNS = [
    "0.9\n-0.25\n1500.5\n3\n",
    "0.9 -0.25 1500.5 3",
    "0.9, -0.25, 1500.5,\n3\n",
    "0.9;-0.25;1500.5;3\n",
    "My values (run 2)\n\npred\n0.9\n\n-0.25\n  1500.5  \n3\n",
    "# comment\n0.9  # first\n-1/4\n1_500.5\n0x3p0\n",
    '"0,9"\n"-0,25"\n"1500,5"\n"3"\n',
    "name,pred\na,90%\nb,-25%\nc,1500.5\nd,3\n",
    "[0.9, -0.25, 1500.5, 3]",
    '[\n  "0.9",\n  "-0.25",\n\n  "1500.5",\n  "3",\n]\n',
    "Predictions\n[ 9.0000e-01 -2.5000e-01  1.5005e+03  3.0000e+00]\n",
    "x = np.array([0.9, -0.25, 1500.5, 3.], dtype=np.float64)",
    "Parameter containing:\ntensor([0.9, -0.25, 1500.5, 3.], device='cuda:0', requires_grad=True)",
    "tensor(0.9)\ntensor(-0.25)\ntensor(1500.5)\ntensor(3.)\n",
    "(0.9, -0.25, 1500.5, 3)",
    "\x1b[31mE  tensor([0.9, -0.25,\x1b[0m\n\x1b[31mE  1500.5, 3.])\x1b[0m\n",
    'Report\n""\npred\n0.9\n-0.25\n1500.5\n3\n',
    "```\n0.9\n-0.25\n1500.5\n3\n```\n",
]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
@pytest.mark.parametrize(
    ("content", "suffix"), [(t, ":pred") for t in TABLES] + [(c, "") for c in COLUMNS]
)
def test_variants_read_as_the_clean_file(read, content, suffix, encoding, newline):
    assert read(content.replace("\n", newline), suffix, "DATA.CSV", encoding) == VALUES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1\n2\nabc\n4\n", "line 3: 'abc' is not a number"),
        ("1.2.3\n2\n", "line 1: '1.2.3' is not a number"),
        ("pred\nabout 0.9\n2\n", "line 2"),
        ("a,b\nNA,NA\n1,2\n", "line 2, column a: 'NA' marks a missing value"),
        ("name,x,y\na,about 0.9,1\nb,2.5,0\n", "line 2, column x: 'about 0.9'"),
        ("x,y\noops,1\n2.5,0\n3.5,1\n", "line 2, column x: 'oops'"),
        ("1" * 3000, "characters long"),
        ("1 2 abc", "'abc' is not a number"),
        ("1,,3\n", "the cell is empty"),
        ("NA\n1.5\n", "line 1: 'NA' marks a missing value"),
        ("1.5\n#N/A\n2\n", "line 2: '#N/A' marks a missing value"),
        ('x\n1.5\n""\n2\n', "line 3: the cell is empty"),
        ("1.5,2.5\n3.5\n", "line 2: this row has 1 value"),
        ("1 2\n3\n4 5\n", "line 2: this row has 1 value"),
        ("1\n2 3\n4 5\n", "line 2: this row has 2 values"),
        ("0,9\n0,2\n", "`decimal_comma=True`"),
        ("1,234.5\n2,345.5\n", "one number or two columns"),
        ('"1,234"\n"2,345"\n', "decimals or thousands"),
        ("name,x\na,1.5\nb,2\nTotal,3.5\n", "summary row"),
        ("[[1, 2], [3]]", "ragged"),
        ("[1, [2]]", "ragged"),
        ("[1, 2", "never closed"),
        ("[1,, 2]", "empty element"),
        ("[" * 100 + "1" + "]" * 100, "limit"),
        ('{"a": [1, 2', "truncated"),
        ('{"a" [1, 2]}', "not JSON"),
        ("hello\nworld\n", "no numbers"),
        ("\n \n", "empty"),
        ("bdcd\n4049\n", "@bf16"),
        ("0x40 0x7e", "8-bit words"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, content, cause):
    with pytest.raises(InputError, match=cause.replace("(", r"\(")):
        read(content)


def test_options_settle_ambiguous_text(read):
    assert read("0,9\n1,2\n", decimal_comma=True) == [0.9, 1.2]
    assert read("0,9\n1,2\n", decimal_comma=False) == [[0, 9], [1, 2]]
    assert read("0,9\n1,2\n", ":1") == [9, 2]
    assert read("7\n0.5\n", header=True) == [0.5]
    assert read("4049\n3e00\n", "@int") == [4049, 3]


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        ("4049 BDCD\n", "@bf16"),
        ("16457\n-16947\n", "@bf16"),
        ("tensor([ 16457, -16947], dtype=torch.int16)", "@bf16"),
        ("{0x4049,\n 0xbdcd};", ""),
        ("[0x4049, 0xbdcd]", ""),
        ("0100000001001001\n1011110111001101\n", "@bf16"),
        ("step,out\n1,4049\n2,bdcd\n", ":out@bf16"),
        ("kernel output\n0x4049\n0xbdcd\n", ""),
        ("0x40490000 0xbdcd0000", ""),
    ],
)
def test_bit_patterns(read, content, suffix):
    assert read(content, suffix) == [3.140625, -0.10009765625]


@pytest.mark.parametrize("separator", ["\n", " ", ","])
def test_text_longer_than_a_block(read, separator):
    values = normal(150_000).tolist()
    assert read(separator.join(map(repr, values))) == values


def test_a_fault_deep_in_a_file_has_its_line(read):
    with pytest.raises(InputError, match="line 400002: 'x'"):
        read("value\n" + "0.125\n" * 400_000 + "x\n")


def test_printed_bf16_values_stay_exact(read):
    values = cast(normal(500, scale=1e-9)).tolist()
    for style in ("{!r}", "{:.18e}"):
        assert read("\n".join(map(style.format, values))) == values


def test_text_that_is_held_whole_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(reader, "MAX_WHOLE_TEXT", 10)
    with pytest.raises(InputError, match="limited to 10"):
        read("[1, 2, 3, 4, 5]")


def test_stdin_takes_text_npy_and_raw_bytes(bf16):
    values = np.array([2, 0.5], np.float32)
    np.save("x.npy", values)
    for operand, data in (
        ("-", b"2 0.5"),
        ("-", Path("x.npy").read_bytes()),
        ("-@f32", values.tobytes()),
        ("-@bf16", b"\0@\0?"),
    ):
        assert bf16("convert", operand, "-", stdin=data).out == "2.0\n0.5\n"
    assert bf16.json("op bce -:p -:t", stdin="p,t\n0.5,1\n0.5,0\n")["count"] == 2


@given(st.lists(st.floats(), min_size=2, max_size=8), st.sampled_from(["\n", " ", ", ", "\t", ";"]))
def test_any_doubles_read_back(read, values, separator):
    assert_same(cast(read(separator.join(map(repr, values)))), cast(values))


PIECES = [*'019.,;-e \n\t"[](){}:#@/*x\0é', "nan", "0x", "a", "tensor(", '{"a":', "//", "..."]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from(PIECES), max_size=25),
    st.sampled_from(["a.txt", "a.hex"]),
    st.sampled_from(["", "@bf16", ":a", ":0", " --header"]),
)
def test_any_text_gives_a_result_or_a_clear_error(bf16, pieces, name, suffix):
    Path(name).write_text("".join(pieces), encoding="utf-8")
    assert bf16("scan --json", name + suffix).status in (0, 2)
