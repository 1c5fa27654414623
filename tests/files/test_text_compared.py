"""Two texts pass only if all that they say agrees: labels, integers, and the digits of values."""

import zipfile

import numpy as np
import pytest
from support import cast, normal

import bf16cli
from bf16cli.errors import InputError
from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / f"{len([*tmp_path.iterdir()])}.txt"
        path.write_text(content + "\n", encoding="utf-8")
        return str(path)

    return save


def values(operand, **options):
    tensor = Inputs(ReadOptions(**options)).tensor(operand)
    return tensor.read(0, tensor.count).reshape(tensor.shape).tolist()


@pytest.mark.parametrize(
    ("form", "one", "other"),
    [
        ("y[{}] = 1.5\ny[{}] = 2.5", "01", "10"),
        ("y[{}] = 1.5\ny[{}] = 2.5", "01", "12"),
        (",a\n{},1.5\n{},2.5", "01", "10"),
        ("{} = [1.5, 2.5]\n{} = [3.5, 4.5]", "qk", "kq"),
        ("{} 1.5\n{} 2.5", ("loss", "acc"), ("acc", "loss")),
        ("1.5 {}\n2.5 {}", ("ms", "s"), ("us", "ms")),
        ("x,n\n1.5,{}k\n2.5,4k", "3", "9"),
        ("day,x\n2025-01-0{},1.5\n2025-01-09,2.5", "1", "2"),
        ("time,x\n10:00:0{},1.5\n10:00:09,2.5", "1", "2"),
        ("name,{}\na,1.5\nb,2.5", ["ms"], ["us"]),
        ("scale {}\n1.5\n2.5", "3", "7"),
        ("scale {}\na,b\n1.5,2.5\n3.5,4.5", "3", "7"),
        ("max {} tensor([1.5, 2.5])", ["-3"], "3"),
        ('{{"y": [1.5, 2.5], "unit": "{}"}}', ["ms"], ["us"]),
        ('{{"{}": 1.5, "{}": 2.5}}', "01", "12"),
        pytest.param("1.5 ok\n" * 300 + "1.5 {}", ["ok"], ["bad"], id="late"),
    ],
)
def test_labels_must_agree(saved, form, one, other):
    assert bf16cli.compare(saved(form.format(*one)), saved(form.format(*one))).verdict == "exact"
    with pytest.raises(InputError):
        bf16cli.compare(saved(form.format(*one)), saved(form.format(*other)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("y = tensor([1.5, 2.5], device='cuda:0')", "y: np.array([1.5, 2.5], dtype=float32)"),
        ("2025-01-02 10:00:01,123 INFO [1.5, 2.5]", "2025-01-03 11:00:07,456 INFO [1.5, 2.5]"),
        ("$1 = {1.5, 2.5}", "$2 = {1.5, 2.5}"),
        ("# kernel\n1.5\n2.5", "# reference\n1.5\n2.5"),
        ("y[0] = 1.5\ny[1] = 2.5", "1.5\n2.5"),
        ("C[0][1] 1.5\nC[1][0] 2.5", "1.5\n2.5"),
        ("Report\nNAME,X\na,1.5\nb,2.5", "name,x\na,1.5\nb,2.5"),
        ("fc2 1.5\nfc1 2.5", "1.5\n2.5"),
        ("Run 7\nstep 1: [1.5]\nstep 2: [2.5]", "[[1.5], [2.5]]"),
        ("name,x\na,1.5\nb,2.5", '"name";"x"\r\n"a";1,5\r\n"b";2,5'),
    ],
)
def test_how_a_text_was_printed_does_not_matter(saved, one, other):
    assert bf16cli.compare(saved(one), saved(other)).verdict == "exact"


def test_a_named_column_is_compared_alone(saved):
    got, want = saved("id,got\na,1.5\nb,2.5"), saved("id,want\nc,1.5\nd,2.5")
    assert bf16cli.compare(got + ":got", want + ":want").verdict == "exact"


@pytest.mark.parametrize("indexes", [(2, 0, 1), (0, 1, 1), (0, 1, 5), (*range(90_000), 7)], ids=len)
@pytest.mark.parametrize(("head", "line"), [("", "y[{}] = 1.5"), (",y\n", "{},1.5")])
def test_indexes_that_do_not_count_up_pair_with_no_array(saved, indexes, head, line):
    path, same = saved(head + "\n".join(map(line.format, indexes))), np.full(len(indexes), 1.5)
    with pytest.raises(InputError):
        bf16cli.compare(same.astype("f4"), path)
    with pytest.raises(InputError):
        bf16cli.check("abs", same, got=path)
    assert bf16cli.scan(path).total.count == len(indexes)


@pytest.mark.parametrize(
    "content",
    [
        "0 0 1.5\n0 1 2.5\n1 0 3.5\n1 1 4.5",
        "0,0,1.5\n0,1,2.5\n0,2,3.5",
        "tid 32 val 1.5\ntid 0 val 2.5",
        "1.5 0\n2.5 1\n3.5 2",
        "[(0, 1.5), (1, 2.5), (2, 3.5)]",
        "0000000 1.5 2.5",
        "topk(\nvalues=tensor([5., 4.]),\nindices=tensor([4, 3]))",
        "+ 1.5\n- 2.5\n+ 3.5",
        "1.5 e-3\n2.5 e-4",
        pytest.param("1.5 ok\n" * 300 + "1.5 7.5", id="late"),
        "int x[3] = {010, 020, 7};",
        "0x10:\t0.5\t1.25\n0x18:\t2.5\t3.5\n0x40:\t1\t2",
        "tensor([1.5], dtype=torch.int32)",
    ],
)
def test_what_would_be_misread_is_refused(saved, content):
    with pytest.raises(InputError):
        values(saved(content))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("(gdb) x/3f x\n0x4040 <x>:\t0.5\t1.25\n0x4048 <x+8>:\t-2", [0.5, 1.25, -2]),
        ("2024-05-01 12:00:01,123 INFO 1.5\n2024-05-01 12:00:02,456 INFO 2.5", [1.5, 2.5]),
        ("\N{EN DASH}1.5\n2.5", [-1.5, 2.5]),
        ("{0, 00, 1e-05, 010.5}", [0, 0, 1e-5, 10.5]),
        ("0.5 1\n1.5 0\n2.5 1", [[0.5, 1], [1.5, 0], [2.5, 1]]),
        ("tensor([9007199254740993])", [2**53 + 1]),
    ],
)
def test_values_are_read(saved, content, expected):
    assert values(saved(content)) == expected


@pytest.mark.parametrize(
    ("content", "place"),
    [(" 1.5 2.5\n 3.5 4.5\n[ CPUFloatType{2,2} ]", "line 3: '\\[ CPU"), ("a=1 b=2.5", "'a=1'")],
)
def test_a_refusal_quotes_what_is_in_the_way(saved, content, place):
    with pytest.raises(InputError, match=place):
        values(saved(content))


@pytest.mark.parametrize(
    "form",
    [
        *("tensor([{}, 2], dtype=torch.int32)", "tensor([{}, 2])", "array([{}, 2])", "[{} 2]"),
        *("{}\n2", "int x[] = {{{}, 2}};", "id,x\n{},0.5\n2,1.5", '{{"id": [{}], "x": [0.5]}}'),
    ],
)
def test_integers_must_be_equal(saved, form):
    rounded, exact = saved(form.format(50176)), saved(form.format(50257))
    assert not bf16cli.compare(rounded, exact).passed
    assert bf16cli.compare(exact, exact).verdict == "exact"


def test_whole_floats_are_still_rounded(saved):
    assert bf16cli.compare("1000", "1001").passed
    assert bf16cli.compare(saved("1000\n2"), saved("1001\n2"), dtype="bf16").passed
    assert bf16cli.compare(saved("1000\n2"), saved("1001.0\n2")).passed
    assert bf16cli.compare(saved("Array([1000], dtype=bfloat16)"), saved("[1001]")).passed


@pytest.mark.parametrize("scale", [1e-20, 1, 1e4])
@pytest.mark.parametrize(
    ("dtype", "style"), [("f32", ".9g"), ("f32", ".8e"), ("bf16", ".9g"), ("bf16", "g")]
)
def test_digits_that_identify_values_are_those_values(saved, dtype, style, scale):
    data = normal(500, scale=scale)
    exact = data.astype("f4") if dtype == "f32" else cast(data)
    path = saved("\n".join(format(value, style) for value in exact.tolist()))
    assert bf16cli.compare(path, exact, dtype=dtype).verdict == "exact"


@pytest.mark.parametrize(
    ("dtype", "content"),
    [
        ("f32", "0.123457\n1.23457"),
        ("f32", "0.12345678901234\n0.5"),
        ("bf16", "0.4922\n0.0012"),
        ("bf16", "0.4922\n1100"),
        ("bf16", "0.301\n0.5"),
    ],
)
def test_other_digits_are_not_rounded(saved, dtype, content):
    with pytest.raises(InputError):
        bf16cli.compare(saved(content), [0.5, 0.5], dtype=dtype)


def test_a_zip_without_arrays_is_refused(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w") as archive:
        archive.writestr("a.csv", "1.5\n")
        archive.writestr("b.csv", "2.5\n")
    with pytest.raises(InputError):
        bf16cli.scan(path)


@pytest.mark.parametrize("form", ["{}: [1.5, 2.5]", "{}\n1.5\n2.5", "{0}[0] = 1.5\n{0}[1] = 2.5"])
def test_each_text_may_name_its_one_tensor(saved, form):
    assert bf16cli.compare(saved(form.format("got")), saved(form.format("want"))).verdict == "exact"


@pytest.mark.parametrize(
    "form",
    [
        "{} output = tensor([1.5, 2.5])",
        "{} output:\n1.5\n2.5",
        "torch.Size([2]) {}\ntensor([1.5, 2.5])",
        "2025-01-02 10:00:01,123 INFO [{} 4411] out: [1.5, 2.5]",
        '{{"dtype": "{}", "y": [1.5, 2.5]}}',
        "dtype,y\n{0},1.5\n{0},2.5",
        "dtype,name,y\n{0},a,1.5\n{0},b,2.5",
    ],
)
def test_text_that_is_said_of_the_whole_tensor_may_differ(saved, form):
    report = bf16cli.compare(saved(form.format("bf16")), saved(form.format("fp32")))
    assert report.verdict == "exact"
    assert any("bf16" in note and "fp32" in note for note in report.notes)


def test_a_column_of_timestamps_may_differ(saved):
    form = "time,y\n2025-01-0{0} 10:00:00,1.5\n2025-01-0{0} 10:00:01,2.5"
    assert bf16cli.compare(saved(form.format(2)), saved(form.format(3))).verdict == "exact"


@pytest.mark.parametrize(
    ("form", "one", "other"),
    [
        ("1.5 {0}\n2.5 {0}", "ms", "us"),
        ("loss_scale {}\n1.5\n2.5", "8", "16"),
        ('{{"y": [1.5, 2.5], "error": {}}}', "null", '"lost"'),
        ('{{"y": [1.5, 2.5], "word": ["a", "{}"]}}', "a", "b"),
    ],
)
def test_scales_and_results_must_agree(saved, form, one, other):
    with pytest.raises(InputError):
        bf16cli.compare(saved(form.format(one)), saved(form.format(other)))
