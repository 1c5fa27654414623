"""`op` in the rarer formats, in the scaled ones, and in several side by side."""

import numpy as np
import pytest
from support import assert_same, cast, finding_ids, normal

import bf16cli


def test_each_report_of_a_list_is_that_of_its_format_alone(bf16):
    x, names = normal(100), ["bf16", "e5m2fnuz", "tf32", "mxfp4"]
    both = bf16.json("op tanh", x, "--dtype", ",".join(names))
    assert both == {"formats": {name: bf16.json("op tanh", x, "--dtype", name) for name in names}}
    assert bf16("op tanh", x, "--dtype bf16,mxfp4 --atol 0.01").status == 1
    assert "one format" in bf16.error("op tanh", x, "--dtype bf16,f16 --out y.npy")


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_row"])
def test_the_data_is_cast_and_the_arithmetic_is_f32(bf16, name):
    x = normal((5, 70))
    rounded = bf16cli.cast(x, name)
    assert_same(bf16.results("op square", x, "--dtype", name), rounded * rounded)
    report = bf16.json("op sum", x, "--axis 0 --dtype", name)
    got, wanted = rounded.sum(0, float), x.sum(0, float)
    expected = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    assert report["rel_error"]["l2"] == pytest.approx(expected, 1e-4)
    assert (report["dtype"], finding_ids(report)) == (name, ["scaled-inputs"])


def test_a_large_input_meets_no_nan_that_only_a_table_would_hold(bf16):
    x = np.abs(normal(300_000)) + np.float32(1)
    assert_same(bf16.results("op sqrt", x, "--dtype e2m3"), cast(np.sqrt(cast(x, "e2m3")), "e2m3"))


def test_a_few_elements_get_a_headline_too(bf16):
    x = np.array([20, 19.5, 3, -17.25])
    exact = x - np.logaddexp.reduce(x)
    error = np.linalg.norm(cast(exact) - exact) / np.linalg.norm(exact)
    headline = bf16("op log_softmax", x).out.splitlines()[2]
    assert headline.startswith(f"  relative L2 error {error:.3g} ")


def test_plots_say_what_their_ulp_and_their_rows_are(bf16, tmp_path):
    pytest.importorskip("matplotlib")
    assert bf16("op tanh", normal(64), "--dtype mxfp4 --plot op.svg").status == 0
    assert "the ULP are f32" in (tmp_path / "op.svg").read_text()
    q = cast(normal((2, 3, 8, 4)))
    assert bf16("check attention", q, q, q, "--got", -q, "--plot map.svg").status == 1
    assert "rows are of each head, which has 8" in (tmp_path / "map.svg").read_text()
