"""`compare --baseline` on two dumps of a model's layers."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import bf16cli

NAMES = ["embed", *(f"layers.{n}" for n in range(12)), "final", "head"]


def dump(dtype, wrong=None, order=slice(None), names=NAMES):
    """A residual network that rounds each layer. `order` is that of its sums."""
    rng, layers = np.random.default_rng(0), {}
    x = rng.standard_normal((32, 64)).astype(ml_dtypes.bfloat16)
    for name in names:
        weight = rng.standard_normal((64, 64), np.float32) / 8
        step = np.tanh(x.astype(np.float32)[:, order] @ weight[order]).astype(dtype)
        x = layers[name] = (x + step * (8 if name == wrong else 1)).astype(dtype)
    return layers


def compared(wrong=None, names=NAMES, **options):
    got = dump(ml_dtypes.bfloat16, wrong, slice(None, None, -1), names)
    trusted = dump(ml_dtypes.bfloat16, names=names)
    return bf16cli.compare(got, dump(np.float32, names=names), baseline=trusted, **options)


@pytest.mark.parametrize("wrong", [None, "embed", "layers.9", "head"])
def test_it_names_the_first_layer_whose_error_outgrows_the_baselines(wrong):
    report = compared(wrong)
    assert [row.name for row in report.tensors] == NAMES
    assert (report.to_dict().get("first_outgrowing"), report.passed) == (wrong, wrong is None)
    rows = [line.split()[0] for line in str(report).splitlines()[-len(NAMES) :]]
    assert rows == NAMES
    assert max(map(len, str(report).splitlines())) <= 80


def test_of_many_layers_those_around_the_first_are_listed():
    names = [f"layers.{n}" for n in range(60)]
    first_words = [line.split()[:1] for line in str(compared("layers.50", names)).splitlines()]
    assert ["layers.50"] in first_words and ["layers.0"] not in first_words


@pytest.mark.parametrize("names", [NAMES[1:-2], NAMES])
def test_safetensors_has_no_order_so_numbers_go_by_value(tmp_path, names):
    dumps = [dump(ml_dtypes.bfloat16, "layers.9", names=names)]
    dumps += [dump(dtype, names=names) for dtype in (np.float32, ml_dtypes.bfloat16)]
    paths = [str(tmp_path / f"{number}.safetensors") for number in range(3)]
    list(map(save_file, dumps, paths))
    report = bf16cli.compare(*paths[:2], baseline=paths[2])
    assert [row.name for row in report.tensors if row.name in NAMES[1:-2]] == NAMES[1:-2]
    assert bool(report.notes) == (names == NAMES)
    # One input that has kept its order is enough.
    assert bf16cli.compare(paths[0], dumps[1], baseline=paths[2]).first_outgrowing == "layers.9"


def test_the_plot_has_the_layers_in_order(tmp_path):
    pytest.importorskip("matplotlib")
    from bf16cli.commands.compare.plot import layer_figure

    report = compared("layers.9", plot=tmp_path / "layers.png")
    (axes,) = layer_figure(report).axes
    assert axes.collections[0].get_offsets()[:, 1].tolist() == [r.rel_l2 for r in report.tensors]
    assert (tmp_path / "layers.png").stat().st_size


def test_a_tensor_that_is_missing_is_named_before_the_growth_of_the_error():
    got, trusted = dump(ml_dtypes.bfloat16, names=NAMES[:-1]), dump(ml_dtypes.bfloat16)
    report = bf16cli.compare(got, dump(np.float32), baseline=trusted)
    assert (report.passed, report.only_in_reference) == (False, ["head"])
    assert "head" in str(report).splitlines()[2]
