"""Whatever holds a number is read, or dropped with a note that names it, or refused."""

import io
import json
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cast, normal

from bf16cli.errors import InputError
from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions


class Text:
    def __init__(self, path):
        self._path = path

    def source(self, content, suffix="", name="data.txt", **options):
        (self._path / name).write_text(content, encoding="utf-8")
        inputs = Inputs(ReadOptions(**options))
        source = inputs.source(f"{self._path / name}{suffix}")
        self.notes = " ".join(inputs.options.reporter.notes).replace(str(self._path), "")
        self.element = source.tensors[0].element.name
        return {t.name: t.values(0, t.count).reshape(t.shape).tolist() for t in source.tensors}

    def __call__(self, *parts, **options):
        (values,) = self.source(*parts, **options).values()
        return values

    def refuses(self, cause, *parts, **options):
        with pytest.raises(InputError, match=re.escape(cause)):
            self.source(*parts, **options)


@pytest.fixture
def text(tmp_path):
    return Text(tmp_path)


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", " ", ", "])
@pytest.mark.parametrize("marker", ["", "NA", "n/a", "-", "--", "null", "#N/A", "oops"])
@pytest.mark.parametrize("header", [[], [["a", "b", "c"]]])
def test_a_missing_cell_is_refused_in_any_place(text, separator, marker, header):
    for place in range(9):
        cells = ["0.5", "1.5", "2.0", "1.0", "2.0", "4.0", "0.25", "2.5", "3.5"]
        cells[place] = marker
        rows = [*header, cells[:3], cells[3:6], cells[6:]]
        text.refuses("line", "".join(separator.join(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    "content",
    [
        '{"pred":["n/a",0.5,0.25],"target":[1,0,1]}',
        '{"pred":[0.5,"",0.25],"target":[1,0,1]}',
        '{"pred":{"0":null,"1":0.5,"2":0.25},"target":{"0":1,"1":0,"2":1}}',
        '[{"target":1},{"pred":0.5,"target":0},{"pred":0.25,"target":1}]',
        '{"pred":0.5,"target":1}\n{"pred":0.25,"target":0}\n{"target":1}\n',
        "pred,target\n,1\n0.5,0\n0.25,1\n",
        "pred;target\n0,5;1\nNA;0\n0,25;1\n",
    ],
)
def test_missing_cells_are_left_out_only_where_nothing_is_paired(text, content):
    text.refuses("Write nan there", content)
    assert text.source(content, skips_missing=True) == {"pred": [0.5, 0.25], "target": [1, 0, 1]}
    assert "left out 1 missing value of pred" in text.notes


def test_a_sparse_column_is_kept(text):
    rows = "0.5,\n" * 300 + "1.5,7\n"
    assert text.source("a,b\n" + rows, skips_missing=True)["b"] == [7]
    assert text(rows, skips_missing=True)[-2:] == [1.5, 7]
    text.refuses("line 1, column 1: the cell is empty", rows)
    text.refuses("missing value", '{"pred": [null, null], "target": [1, 0]}')
    text.refuses("the cell is empty", "pred,target\n,1\n,0\n")


@pytest.mark.parametrize("style", ["{}", "{:07o}", "{:08x}", "{:#x}", "{:04d}"])
@pytest.mark.parametrize(("start", "step"), [(0, 1), (1, 1), (100, 50), (16, 16), (90, -10)])
@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("values", [["0.5", "1.5", "2.5", "0.25"], ["7", "3", "9", "4"]])
def test_an_index_is_not_data(text, style, start, step, separator, values):
    rows = [f"{style.format(start + n * step)}{separator}{v}\n" for n, v in enumerate(values)]
    text.refuses("an index or offsets", "".join(rows), decimal_comma=False)
    assert text("".join(rows), ":1") == [*map(float, values)]


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("0000000  1  2  3  4\n0000020  5  6  7  8\n0000040\n", "", "an index or offsets"),
        ("step 1 loss 0.5\nstep 2 loss 0.7\nstep 3 loss 0.2\n", "", "data.txt:3"),
        ("0000000 4049 bdcd\n0000004\n", "@bf16", "an index or offsets"),
        ("0000 3f80\n0001 4000\n0002 3e00\n", "@bf16", "an index or offsets"),
        ("0    0.50\n1    1.25\ndtype: float64\n", "", "an index or offsets"),
        ("0x4010 <buf>:\t0x3f80\t0x4000\n", "@bf16", "an address"),
        ("0x4010 <buf>:\t0x3f80\t0x4000\n", "", "an address"),
        ("00000000: 803f 0040  .?.@\n", "@bf16", "an address"),
        (
            "x =\n\n   1.0e+03 *\n\n  1.0240  2.0480  0.5120\n  0.2560  0.1280  0.0640\n",
            "",
            "factor",
        ),
        ("   1.0e-03 *\n  1.0240  2.0480\n  0.2560  0.1280\n", "", "factor"),
        ("0.001 *\n1.5\n2.5\n", "", "factor"),
        ("Loss (x1000)\n1.5\n2.5\n", "", "factor"),
        ("1e3 * [1.5, 2.5]", "", "factor"),
        ("[1.5, 2.5]\n3.5\n", "", "line 2: a number in '3.5'"),
        ("[[oops, 1], [2, 3]]", "", "'oops' is not a number"),
        ("0,5, 1,25, 2,5\n", "", "`decimal_comma=True`"),
        ("0,5\n1,25\n2,75\n", ":0", "`decimal_comma=True`"),
        ("[0,5, 1,25]", "", "decimal commas"),
        ("56\n64\n48\n", "@e4m3", "hex or decimal"),
        ("4049 4000\n", "@bf16", "hex or decimal"),
        ("0000000000000001\n0000000000000010\n", "@bf16", "hex or binary"),
        ("3f80,,4000\n", "@bf16", "missing"),
        ("{0x3f80,,0x4000}\n", "@bf16", "empty element"),
        ("3f80\t4000\n\t3e00\n", "@bf16", "missing"),
        ("a: tensor([1., 2.])\nb: tensor([1., 2., 3.])", "", "Keep one tensor"),
        ("tensor([1.])\ntensor([1.], dtype=torch.bfloat16)", "", "several lists"),
        ("tensor([0.3000], dtype=torch.bfloat16)", "", "no value of bf16 prints as '0.3000'"),
        ("tensor([16457, 3], dtype=torch.int16)", "", "bit patterns or integers"),
        ("12 [1.5 2.5\n13  3.5]", "", "line 1: a number in '12"),
        ("0.5\n1.25\nall in units of 1e-3\n", "", "put # before a line that is not data"),
        ("0.0,0.5\n1.0,0.25\n2.0,0.75\n", "", "an index or offsets"),
        ("0.000e+00 0.5\n1.000e+01 0.25\n2.000e+01 0.75\n", "", "an index or offsets"),
        ("id,2023,2024\na,1.5,2.5\nb,3.5,4.5\n", "", "a header of years"),
        ("id,2023\na,15\nb,35\n", "", "a header of years"),
        ("0.5,1,\n0.25,\n", "", "the cell is empty"),
        ("0.5, 1, 2,\n3\n4\n", "", "line 2: this row has 1 value"),
        ("cat 3.5 0.5\ndog 1.5 2.5 1\ncow 0.5 3.5 2\n", "", "line 2"),
        pytest.param('a,b\n"' + "x" * 140_000 + '",1', "", "a quote left open", id="long quote"),
        ("1 2 oops\n1.5 2\n4.5 5\n", "", "line 2"),
        ('{"a": ["1, 5", "2"]}', "", "a comma"),
        ('{"a": [1], "a": [2]}', "", "twice"),
    ],
)
def test_what_could_be_misread_is_refused(text, content, suffix, cause):
    text.refuses(cause, content, suffix)


def test_hex_files_hold_no_binary(text):
    text.refuses("0b before binary", "0000000000000001\n0000000000000010\n", "@bf16", "w.hex")
    assert text("4049\n4000\n", "@bf16", "w.hex") == [3.140625, 2]


@pytest.mark.parametrize(
    "content", ["0x38\n0x40\n0x30", "[56, 64, 48]", "00111000\n01000000\n00110000\n"]
)
def test_words_whose_base_is_plain(text, content):
    assert text(content, "@e4m3") == [1, 2, 0.5]


@pytest.mark.parametrize(
    ("content", "suffix", "named"),
    [
        ("Results\nscale 1000\n\n0.5\n1.25\n", "", "scale 1000"),
        ("# scaled by 1e3\n0.5\n1.25\n", "", "scaled by 1e3"),
        ("0.5 # was 0.7\n1.25\n", "", "was 0.7"),
        ("0.5\n1.25\n// 2.5\n", "", "// 2.5"),
        ("2024-01-02\n0.5,1.25\n", "", "2024-01-02"),
        ("Results for lr 0.001\n0.5,1.25\n", "", "lr 0.001"),
        ("0: 0.5\n1: 1.25\n", "", "0:, 1:"),
        ("[0] 0.5\n[1] 1.25\n", "", "[0], [1]"),
        ("In [0, 1] or more\n0.5\n1.25\n", "", "[0, 1]"),
        ("scale 8\ntensor([0.5, 1.25])", "", "scale 8"),
        ('{"x": [0.5, 1.25], "scale": 8}', "", "scale: 8"),
        ("0x3f00 0x3fa0 /* 0x4000 */", "", "0x4000"),
    ],
)
def test_a_skipped_number_is_named(text, content, suffix, named):
    assert text(content, suffix) == [0.5, 1.25]
    assert named in text.notes


@pytest.mark.parametrize(
    ("content", "suffix"),
    [("0,5\n1,25\n2,5\n", ":0"), ("0,5, 1,25, 2,5\n", ""), ("x\n0,5\n1,25\n2,5\n", ":x")],
)
def test_a_decimal_comma_never_parts_columns(text, content, suffix):
    assert text(content, suffix, decimal_comma=True) == [0.5, 1.25, 2.5]


@pytest.mark.parametrize("separator", [",", " ", "\t", ";"])
def test_a_header_behind_a_hash_names_columns(text, separator):
    saved = io.StringIO()
    np.savetxt(saved, [[0.5, 1], [0.25, 0]], delimiter=separator, header=f"Run\npred{separator}y")
    assert text(saved.getvalue(), ":pred") == [0.5, 0.25]
    assert text(saved.getvalue()) == [[0.5, 1], [0.25, 0]]


def test_years_may_head_columns(text):
    table = "id,2023,2024\na,1.5,2.5\nb,3.5,4.5\n"
    assert text.source(table, header=True) == {"2023": [1.5, 3.5], "2024": [2.5, 4.5]}
    assert text("2023,0.5\n2023,1.5\n") == [[2023, 0.5], [2023, 1.5]]


def test_quoted_line_breaks_straddle_blocks(text):
    assert text("note,x\n" + '"a\n""b""\nc",0.5\n' * 100_000, ":x") == [0.5] * 100_000


def test_plain_matrices_have_no_index(text):
    assert text("1 2 3\n4 5 6\n7 8 9\n") == [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    assert text("0 0.5\n1 1.5\n", header=False) == [[0, 0.5], [1, 1.5]]


ROWS = [[0.314453125, -1.2734375], [2.515625, 0.4921875]]
PRINTED = [
    "tensor([[ 0.3145, -1.2734],\n        [ 2.5156,  0.4922]], device='cuda:0',\n"
    "       dtype=torch.bfloat16, grad_fn=<MulBackward0>)",
    "array([[0.314453, -1.27344],\n       [2.51562, 0.492188]], dtype=dtype(bfloat16))",
    "Array([[0.314453, -1.27344],\n       [2.51562, 0.492188]], dtype=bfloat16)",
    "<tf.Tensor: shape=(2, 2), dtype=bfloat16, numpy=\narray([[0.314453, -1.27344],\n"
    "       [2.51562, 0.492188]], dtype=bfloat16)>",
    "tf.Tensor(\n[[0.314453 -1.27344]\n [2.51562 0.492188]], shape=(2, 2), dtype=bfloat16)",
    "Tensor(shape=[2, 2], dtype=BFloat16, value=\n[[ 3.14453e-01, -1.27344e+00],\n"
    " [ 2.51562e+00,  4.92188e-01]])",
    "Tensor(shape=[2, 2], dtype=bfloat16, place=Place(gpu:0), stop_gradient=True,\n"
    "       [[ 0.31445312, -1.27343750],\n        [ 2.51562500,  0.49218750]])",
    "torch.Size([2, 2]) tensor([[0.3145, -1.2734],\n [2.5156, 0.4922]], dtype=torch.bfloat16)",
    "out: tensor([0.3145, -1.2734], dtype=torch.bfloat16)\n"
    "out: tensor([2.5156, 0.4922], dtype=torch.bfloat16)",
    "[tensor([0.3145, -1.2734], dtype=torch.bfloat16),\n"
    " tensor([2.5156, 0.4922], dtype=torch.bfloat16)]",
]
PREFIXES = ["", "[rank0]: ", "[rank0]:", "E   ", "> ", "# ", "0: ", "[0] ", "[1,0]<stdout>:", "x: "]
PREFIXES += ["2025-01-02 10:00:0{},123 INFO ", "[2025-01-02 10:00:0{}] [INFO] ", "(Worker pid=7) "]


@pytest.mark.parametrize("printed", PRINTED)
@pytest.mark.parametrize("prefix", PREFIXES)
def test_printed_tensors_of_any_library_and_log(text, printed, prefix):
    lines = [prefix.format(n) + line for n, line in enumerate(printed.split("\n"))]
    assert text("\n".join(lines)) == ROWS
    assert text.element == "bf16"


@pytest.mark.parametrize(
    ("content", "element", "values"),
    [
        ("x: tensor([0.5000, 1.2500])", "text", [0.5, 1.25]),
        ("Tensor(shape=[2], dtype=BFloat16, value= [0.5, 1.25])", "bf16", [0.5, 1.25]),
        ("tensor(0.4922, dtype=torch.bfloat16)", "bf16", [0.4921875]),
        ("<tf.Tensor: shape=(), dtype=float16, numpy=65500.0>", "f16", [65504]),
        ("[np.float16(0.4922), np.float16(2.0)]", "f16", [0.4921875, 2]),
        ("tensor([0.0020, 448.], dtype=torch.float8_e4m3fn)", "e4m3", [2**-9, 448]),
        ("array([0.1], dtype=float32)", "f32", [float(np.float32(0.1))]),
        ("array([0.1], dtype=float)", "text", [0.1]),
        ("((1, 2), (3, 4))", "text", [[1, 2], [3, 4]]),
    ],
)
def test_the_wrapper_gives_the_element(text, content, element, values):
    assert (text(content), text.element) == (values, element)


def test_digits_that_fit_several_values_are_counted(text):
    text("tensor([0.4922, 0.0012, 0.0031], dtype=torch.bfloat16)")
    assert "2 of its elements fit several values of bf16" in text.notes
    assert "precision=" in text.notes
    text("array([0.5, 1.25], dtype=bfloat16)")
    assert not text.notes


@pytest.mark.parametrize(
    ("cells", "uncertainty"),
    [(["0.4922", "0.0012"], 5e-5), (["0.4922", "1.0000"], 0), (["0.9", "0.2"], 0)],
)
def test_fixed_point_digits_have_an_uncertainty(tmp_path, cells, uncertainty):
    (path := tmp_path / "x.txt").write_text(f"tensor([{', '.join(cells)}], dtype=torch.bfloat16)")
    assert Inputs(ReadOptions()).tensor(str(path)).uncertainty == pytest.approx(uncertainty)


def test_a_printed_output_is_judged(bf16, tmp_path):
    (tmp_path / "x.txt").write_text("tensor([0.6602, 0.2676], dtype=torch.bfloat16)")
    (tmp_path / "y.txt").write_text("tensor([0.4922, 0.1621], dtype=torch.bfloat16)")
    assert bf16("check gelu x.txt --got y.txt").status == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_what_pytorch_prints_reads_back_or_has_a_note(text, torch, dtype, scale):
    for count in (2, 8, 60):
        tensor = torch.tensor(normal(count, scale=scale)).to(getattr(torch, dtype)).reshape(2, -1)
        assert text(repr(tensor)) == tensor.double().tolist() or "fit several" in text.notes


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=30), st.sampled_from(["g", ".4e"]))
def test_five_digits_name_any_bf16_value(text, values, style):
    values = cast(values).tolist()
    assert text(f"Array([{', '.join(format(v, style) for v in values)}], dtype=bfloat16)") == values


def test_rows_as_long_as_a_vocabulary(text):
    logits, saved = normal(2 * 50_257).reshape(2, -1), io.StringIO()
    np.savetxt(saved, logits)
    assert text(saved.getvalue()) == logits.tolist()


@pytest.mark.parametrize("shape", [(1,), (3, 1), (2, 3, 2), (70_000,)])
def test_a_json_key_keeps_its_shape_beside_ragged_text(text, shape):
    values = np.arange(np.prod(shape)).reshape(shape).tolist()
    assert text(json.dumps({"tokens": [["a"], ["b", "c"]], "x": values})) == values
    assert "tokens" in text.notes
    text.refuses("ragged", json.dumps({"x": [values, [values, values]]}))


def test_json_takes_memory_in_proportion(tmp_path):
    (path := tmp_path / "big.json").write_text(json.dumps({"x": [0.25] * 600_000, "y": [1]}))
    tracemalloc.start()
    Inputs(ReadOptions()).source(str(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * path.stat().st_size


@pytest.mark.parametrize(
    "piece", [" ", "[", "[ ", "(", "1", "1,", "a", "a.", "-", "#", " #", '"', "[1] ", "x=(", "\n"]
)
@pytest.mark.parametrize("start", ["", "1\n2\n", "x [1.5,\n2] ", '{"a":'])
def test_a_long_run_of_one_piece_is_read_or_refused(bf16, start, piece):
    assert bf16("convert - -", stdin=start + piece * 30_000 + "x\n1\n").status in (0, 2)


@pytest.mark.parametrize("space", "\xa0\u2009\u202f")
def test_a_thin_space_groups_digits(text, space):
    assert text(f"12{space}234.5\n3{space}345.25\n7.5\n") == [12234.5, 3345.25, 7.5]
    assert text(f"12{space}234,5\n3{space}345,25\n", decimal_comma=True) == [12234.5, 3345.25]


def test_what_stands_for_a_value_is_never_dropped(text):
    text.refuses("marks a missing value", "0.25\n########\n0.5\n")
    text.refuses("line 2: a number in 'nan'", "tensor([0.5, 1.5])\nnan\n")


def test_a_printed_frame_with_numbered_columns(text):
    frame = "     0    1\n0  0.5  1.5\n1  2.5  3.5\n"
    assert text.source(frame, header=True) == {"0": [0.5, 2.5], "1": [1.5, 3.5]}


def test_a_print_without_a_dtype_can_be_the_judged_output(bf16):
    x = cast(normal(12))
    y = cast(1 / (1 + np.exp(-x)))
    as_jax_prints = "[" + " ".join(f"{value:g}" for value in y) + "]"
    assert bf16.json("check sigmoid", x, "--got -", stdin=as_jax_prints)["verdict"] == "exact"
    as_f32 = "tensor([" + ", ".join(f"{value:.4f}" for value in 1 / (1 + np.exp(-x))) + "])"
    assert bf16("check sigmoid", x, "--got - --dtype f32", stdin=as_f32).status == 0
    assert "all its digits" in bf16.error("check sigmoid", x, "--got -", stdin=as_f32)
