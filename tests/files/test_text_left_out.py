"""A text is read whole or refused: no value beside the data, and no operation on it, is dropped."""

import json
from pathlib import Path

import pytest

import bf16cli
from bf16cli.errors import InputError
from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions


@pytest.fixture
def saved(tmp_path):
    def save(content, name="x.txt"):
        Path(tmp_path, name).write_text(content + "\n", encoding="utf-8")
        return str(tmp_path / name)

    return save


def values(operand):
    tensor = Inputs(ReadOptions()).tensor(operand)
    return tensor.values(0, tensor.count).reshape(tensor.shape).tolist()


def passes(got, want):
    try:
        return bf16cli.compare(got, want).passed
    except InputError:
        return False


LINES = [
    "[{i}, 0]: {x}",
    "[{i},0]: {x}",
    "({i}, 0) {x}",
    "{x} at [{i}, 0]",
    "pid (0, 0, 0) idx ({i}) x: {x}",
    "y[{i}] = {x}",
    "y[{i}]={x}",
    "y[0, {i}, 0] = {x}",
    "i={i} got={x} want=1.25",
    "i={i} got={x} want 1.25",
    "got={x} idx {i}",
    "{i},got={x}",
    "10:00:0{i}.123 INFO 77 loss={x}",
    "step {i}, loss={x}, tensor([1.5, 2.5])",
    "step {i} loss:{x} tensor([1.5, 2.5])",
    "tensor([1.5, 2.5]) {x}",
    '{{"y": [1.5, 2.5], "loss": {x}}}',
]
TEXTS = [
    "tensor([1.5, 2.5])\nmax {x}",
    "loss: {x}\ntensor([1.5, 2.5])",
    "loss: {x}\n1.5\n2.5",
    "loss = {x}\na,b\n1.5,2\n2.5,3",
    "1.5\n2.5\nmean: {x}",
    "y,note\n1.5,loss={x}\n2.5,loss={x}",
    "{{'y': [1.5, 2.5], 'loss': {x}}}",
    '{{"y": [1.5, 2.5], "loss": {x}}}',
    '{{"y": [1.5, 2.5], "note": "loss: {x}"}}',
    "[Pair(1.5, second={x})]",
    "[array(1.5, second={x})]",
]


@pytest.mark.parametrize("numbers", [(0.5, 3.5), (2, 14)])
@pytest.mark.parametrize("form", LINES + TEXTS)
def test_texts_that_differ_in_a_value_never_pass(saved, form, numbers):
    count = 3 if form in LINES else 1
    got, want = ("\n".join(form.format(i=i, x=x) for i in range(count)) for x in numbers)
    assert not passes(saved(got, "got.txt"), saved(want, "want.txt"))


@pytest.mark.parametrize(
    "content",
    [
        "y[0] = 0.5\ny[1] = 1.25",
        "i=0 y 0.5\ni=1 y 1.25",
        "2025-01-02 10:00:01.123 INFO loss 0.5\n2025-01-02 10:00:02.456 INFO loss 1.25",
        "2025-01-02 10:00:01,123 - train - INFO - tensor([0.5, 1.25])",
        "[   12.345678] [0.5, 1.25]",
        "Run 7 of llama-3.1, 01.02.2025\ny\n0.5\n1.25",
        "step 3: tensor([0.5, 1.25])\n# loss: 0.5",
        "Output(logits=tensor([0.5, 1.25]), past=None)",
        "torch.tensor([0.5, 1.25], device='cuda:0').bfloat16().cpu()",
        "--- out ---\nx -> [0.5, 1.25]\n---",
        "[0.5 1.25] (2,) float32",
        "0.weight 0.5\n0.1.bias 1.25",
        "{0.5f, 1.25f}",
        "float x[2] = {.5f, 1.25f}; // 2 values",
        "float x [2] =\n{\n  0.5f, /* first */\n  1.25f,\n};",
        "std::vector<float> x{0.5f, 1.25f};",
        "#define N 2\nstatic const uint16_t t[N] = { // bf16\n  0x3f00, 0x3fa0u};",
        "(gdb) p x\n$12 = {0.5, 1.25}",
        '{"3": 0.5, "10": 1.25}',
    ],
)
def test_labels_and_declarations_leave_the_values_as_they_are(saved, content):
    assert values(saved(content)) == [0.5, 1.25]
    assert passes(saved(content), [0.5, 1.25])


def test_values_that_count_like_an_index_are_not_taken_for_one(saved):
    assert not passes(saved("i=0 got=1 want 1.25\ni=1 got=2 want 1.25"), [1.25, 1.25])


def test_braces_nest_as_brackets_do(saved):
    assert values(saved("float x[2][2] = {{1, 2.f}, {3, 4}};")) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    "content",
    [
        "float x[4] = {1.5f, 2.f};",
        "uint16_t t[] = {16256, 16384};",
        "$1 = {0 <repeats 14 times>, 1.25}",
        "$1 = {0.5, 1.25...}",
        "$1 = {a = 1.5, b = {1.5, 2}}",
        "{{1.5, 2}, {3}}",
        "[1.0, exp(2.0)]",
    ],
)
def test_lists_that_do_not_spell_out_their_values_are_refused(saved, content):
    with pytest.raises(InputError):
        values(saved(content))


@pytest.mark.parametrize(
    "operand", ["tensor([1., 2.])", "np.array([1.,\n 2.],\n dtype=float32)", "[1., 2.]", "{1., 2.}"]
)
@pytest.mark.parametrize(
    "form",
    [
        *("-X", "y = - X", "-(X)", "~X", "1 - X", "a*X", "exp(X)", "torch.add(a, X)"),
        *("X / 2", "X * a", "X**a", "X @ a", "X + X", "X == X", "X > a", "X.exp()", "X.T", "X[a]"),
        *("X\n  * a", "a +\n  X", "X\n  .exp()", "exp(\n  X\n)", "exp(input=X)"),
    ],
)
def test_an_operation_on_a_list_is_refused(saved, form, operand):
    with pytest.raises(InputError):
        values(saved(form.replace("X", operand)))


def test_a_refusal_names_its_line(saved):
    with pytest.raises(InputError, match="line 5:"):
        values(saved("out\ntensor([[1.5],\n  [2.5]],\n  dtype=torch.float32)\nloss 0.5"))


@pytest.mark.parametrize(
    ("content", "suffix"),
    [
        (" 00 c0 49 40 80 3f", "@bf16"),
        ("0x0,0xc0,0x49,0x40", "@f16"),
        ("uint8_t t[] = {0x80, 0x3f};", "@bf16"),
        ("[0, 192, 73, 64]", "@bf16"),
        ("0000 3f80", "@f32"),
    ],
)
def test_parts_of_words_are_refused(saved, content, suffix):
    with pytest.raises(InputError):
        values(saved(content) + suffix)


@pytest.mark.parametrize("content", ["0x0000 0x0001", "tensor([0, 1], dtype=torch.int16)"])
def test_small_words_of_a_stated_width_are_read(saved, content):
    assert values(saved(content) + "@bf16") == [0, 2.0**-133]


def test_keys_that_were_sorted_as_text_are_refused(saved):
    series = {str(n): n + 0.5 for n in range(11)}
    assert values(saved(json.dumps(series))) == list(series.values())
    for holder in (series, {"y": series}):
        with pytest.raises(InputError):
            values(saved(json.dumps(holder, sort_keys=True)))


def test_missing_cells_do_not_shift_weights_against_their_steps(saved):
    weights, steps = saved("w\n1.5\nNA\n256.5", "w.csv"), saved("s\n0.5\n0.25\nNA", "s.csv")
    assert bf16cli.scan(weights, update=0.5).total.count == 2
    with pytest.raises(InputError):
        bf16cli.scan(weights, update=steps)


def test_shuffled_keys_are_read_in_the_order_of_the_file_but_not_compared(saved):
    path = saved('{"2": 0.5, "0": 1.5, "1": 2.5}')
    assert values(path) == [0.5, 1.5, 2.5]
    assert not passes(path, [0.5, 1.5, 2.5])
