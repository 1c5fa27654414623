import decimal
import doctest
import os
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, EXAMPLES, ROOT, assert_same, cast, normal

import bf16cli
from bf16cli import InputError
from bf16cli.testing import assert_close, assert_correct

X = cast(normal((30, 40)))
Y = cast(np.tanh(X))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            lambda: bf16cli.op("bce", EXAMPLES / "preds.npy", 1),
            ["op bce", EXAMPLES / "preds.npy", 1],
        ),
        (lambda: bf16cli.op("add", 4096, [15, 17], dtype="f16"), ["op add 4096 15,17 --dtype f16"]),
        (lambda: bf16cli.op("sum", X / 3, axis=0, top=2), ["op sum --axis 0 --top 2", X / 3]),
        (lambda: bf16cli.evaluate("log(1 + x)", {"x": 0.001}), ["eval 'log(1 + x)' x=0.001"]),
        (lambda: bf16cli.check("tanh", X, got=Y), ["check tanh", X, "--got", Y]),
        (lambda: bf16cli.compare(Y, np.tanh(X)), ["compare", Y, np.tanh(X)]),
        (lambda: bf16cli.scan("all", dtype="e4m3"), ["scan all --dtype e4m3"]),
        (lambda: bf16cli.round(3.14), ["round 3.14"]),
        (lambda: bf16cli.limits("bf16", "f16"), ["limits bf16 f16"]),
    ],
)
def test_a_report_is_the_commands_json_and_screen(bf16, call, words):
    report = call()
    assert report.to_dict() == bf16.json(*words)
    assert f"{report}\n" == bf16(*words).out
    assert report.passed


def test_fields_are_attributes_and_a_failure_is_false():
    report = bf16cli.check("tanh", X, got=-Y)
    assert (report.verdict, report.passed, bool(report)) == ("fail", False, False)
    assert report.rel_error.l2 == pytest.approx(2, rel=0.01)
    assert bf16cli.encode(1, "1/3")[1].bits == "0x3EAB"
    assert bf16cli.decode(-16947).value == -0.10009765625


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_any_strides_read_in_logical_order(shape, random):
    x = normal([2 * size for size in shape]).astype(random.choice(["<f4", ">f4", "f2", "f8"]))
    view = x[tuple(slice(None, None, random.choice([1, 2, -1])) for _ in shape)]
    view = view.transpose(random.sample(range(len(shape)), len(shape)))
    assert_same(bf16cli.cast(view), cast(view))


def test_strides_across_chunks():
    x = normal((7, 301, 103)).transpose(2, 0, 1)
    assert_same(bf16cli.cast(x, DTYPES["e5m2"]), cast(x, "e5m2"))
    assert bf16cli.check("sum", cast(x), axis=1, got=cast(cast(x).sum(1, "f8"))).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float32", "int64"])
def test_pytorch_tensors_as_they_are(torch, dtype):
    x = (4 * torch.randn(5, 6, generator=torch.manual_seed(0))).to(getattr(torch, dtype))
    x.requires_grad_(x.is_floating_point())
    for view in (x, x.T, x[1:, ::2], x[2, 3], x[:1].expand(4, 6)):
        assert_same(bf16cli.cast(view, torch.float32), view.detach().float().numpy())


def test_a_model_scans_as_its_state_dict(torch):
    model = torch.nn.BatchNorm1d(3)
    report = bf16cli.scan(model, dtype=torch.float16)
    assert report.to_dict() == bf16cli.scan(model.state_dict(), dtype="f16").to_dict()
    assert (report.total.tensors, report.total.count) == (4, 12)


def test_jax_arrays_as_they_are():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.asarray(X, jnp.bfloat16).T
    assert assert_correct("tanh", x, got=jnp.tanh(x), dtype=jnp.bfloat16).dtype == "bf16"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bf16cli.op("tanh", X, grad=X), "`backward=True`"),
        (lambda: bf16cli.op("tanh", X, maxulp=1), "Did you mean max_ulp"),
        (lambda: bf16cli.op("tanh", X, top=1.5), "`top` needs a whole number"),
        (lambda: bf16cli.op("tanh", X, rounding="near"), "Choose from nearest-even"),
        (lambda: bf16cli.op(np.tanh, X), "name or a formula"),
        (lambda: bf16cli.op("tanh", None), "x holds NoneType"),
        (lambda: bf16cli.op("tanh", [[1], [1, 2]]), "not an array of numbers"),
        (lambda: bf16cli.op("tanh", X + 1j), "complex64"),
        (lambda: bf16cli.op("tanh", np.ma.masked_less(X, 0)), "masked elements"),
        (lambda: bf16cli.op("tanh", np.array([16457], np.uint16)), "bit patterns or integers"),
        (lambda: bf16cli.op("tanh", []), "no elements"),
        (lambda: bf16cli.op("tanh", "missing.npy"), "no such file"),
        (lambda: bf16cli.check("tanh", X, got=Y.T), "got has shape (40, 30)"),
        (lambda: bf16cli.evaluate("x", X), "as a mapping"),
        (lambda: bf16cli.decode(3.14), "an integer or text"),
    ],
)
def test_bad_input_is_named_in_keywords(call, cause):
    with pytest.raises(InputError) as raised:
        call()
    assert cause in str(raised.value)
    assert "--" not in str(raised.value)


def test_a_call_leaves_its_process_alone(capfd, monkeypatch):
    monkeypatch.setattr(os, "fork", None)
    x = np.resize(np.array([np.nan, np.inf, 1e38, 1e-40], np.float32), 5_000_000)
    before = x.tobytes(), dict(os.environ)
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"):
        bf16cli.op("exp", x, threads=2)
        bf16cli.compare(cast(x), x, threads=2)
        bf16cli.scan({"x": x}, dtype="f16")
        bf16cli.evaluate("log(1 + x)/0", {"x": x[:9], "unused": 1})
        assert set(np.geterr().values()) == {"raise"}
    assert (x.tobytes(), dict(os.environ)) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["tanh", "softmax", "sum"])
def test_no_full_size_copy_is_made(name):
    x = np.zeros((8192, 4096), DTYPES["bf16"])
    got = {"tanh": x, "softmax": np.full_like(x, 2**-13), "sum": x[0]}[name]
    tracemalloc.start()
    assert_correct(name, x, got=got, axis=None if name == "tanh" else 0, threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * x.nbytes


def test_importing_loads_no_array_library():
    code = "import sys, bf16cli; bf16cli.encode(3.14); print({'numpy', 'torch'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "set()\n"


def test_a_failed_assertion_shows_the_screen_and_none_of_our_frames(tmp_path):
    (tmp_path / "test_kernel.py").write_text(
        "from bf16cli.testing import assert_correct\n"
        "def test_relu(): assert_correct('relu', [1, -2], got=[1, -2])\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    )
    assert "AssertionError: check relu" in done.stdout
    assert "testing.py" not in done.stdout


def test_assert_close_pairs_mappings_by_name():
    assert_close({"a": Y, "b": {"c": X}}, {"b": {"c": X}, "a": np.tanh(X)})
    with pytest.raises(AssertionError, match="Only in GOT: c"):
        assert_close({"a": Y, "c": X}, {"a": np.tanh(X), "b": X})


@pytest.mark.parametrize("function", [assert_correct, *map(bf16cli.__getattr__, bf16cli.__all__)])
def test_each_public_name_has_a_docstring_whose_examples_hold(function):
    assert function.__doc__
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder(recurse=False).find(
        function, globs={function.__name__: function}
    ):
        assert runner.run(test).failed == 0


def test_what_a_model_returns_is_an_input(torch):
    x = torch.randn(3, 4, dtype=torch.bfloat16, requires_grad=True)
    assert len(bf16cli.compare((x, x[0], None), (x, x[0], None)).tensors) == 2
    assert bf16cli.compare([x, x], [x, x]).count == 24
    assert all(tensor.skipped for tensor in bf16cli.scan(torch.nn.LazyLinear(3)).tensors)


def test_a_string_in_a_mapping_is_no_operand():
    assert bf16cli.scan({"w": [1.5, 2.5], "split": "all", "arch": "resnet"}).total.count == 2


def test_stored_integers_must_be_equal():
    assert not bf16cli.compare(np.array([1000, 2000]), np.array([1001, 2001])).passed
    assert bf16cli.compare(np.array([1001, 2001]), np.array([1001, 2001])).verdict == "exact"


def test_the_callers_modes_change_nothing(torch):
    with decimal.localcontext(traps=[decimal.FloatOperation], prec=3):
        assert "3.140625" in str(bf16cli.encode(3.14))
    torch.set_flush_denormal(True)
    try:
        assert bf16cli.cast([1e-39], "bf16").view(np.uint32).tolist() == [0x000B0000]
        assert np.float32(2.0**-126) / np.float32(2) == 0
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize(
    "use",
    ["from bf16cli import testing", "str(bf16cli.encode(1))", "bf16cli.check('exp', 1, got=2)"],
)
def test_the_first_use_leaves_the_random_state_alone(use):
    code = f"import random, bf16cli; s = random.getstate(); {use}; assert s == random.getstate()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize(
    ("got", "reference", "words"),
    [
        (np.array([1, 2]), np.array([1, 3]), "1 of 2 differ, and int64 must be equal"),
        (X > 0, X > 1, "bool must be equal"),
        ({"module.w": X}, {"w": X}, "Only in GOT: module.w"),
        ({"w": X}, {"w": X.T}, "transposed"),
    ],
)
def test_a_failure_without_any_floats_to_measure_is_told(got, reference, words):
    with pytest.raises(AssertionError) as raised:
        assert_close(got, reference)
    assert words in " ".join(str(raised.value).split())


def test_lists_and_tuples_in_a_tree_are_walked():
    def tree(last):
        return X, {"layers": [{"w": X}, (X[0], last)], "sizes": [30, 40]}

    assert_close(tree(Y), tree(Y))
    report = bf16cli.compare(tree(2 * Y), tree(Y))
    assert [row.name for row in report.tensors if row.verdict == "fail"] == ["1.layers.1.1"]
    assert bf16cli.scan([{"w": 1e6 * X}], dtype="f16").total.overflow
    assert bf16cli.op("softmax", [X[0], X[1]]).shape == (2, 40)
    endless = []
    endless += [endless, endless]
    with pytest.raises(InputError, match="nested"):
        bf16cli.scan(endless)


def test_the_dictionary_holds_an_id_as_a_plain_string():
    (finding,) = bf16cli.scan([1e-9], dtype="f16").to_dict()["findings"]
    assert (type(finding["id"]), finding["id"]) == (str, "underflow")
