"""A quantised checkpoint passes only with the error that quantising its original explains."""

import json
from pathlib import Path

import numpy as np
import pytest
from commands.compare.quantisers import (
    DOWN,
    FIRST,
    GATE,
    LARGEST,
    LINKS,
    OUT,
    SCHEMES,
    SECOND,
    UP,
    K,
    Q,
    V,
    quantised,
    scales_of,
    smoothed,
)
from integer_layers import as_gptq, saved
from safetensors.numpy import save_file
from support import ALL_DTYPES, FORMATS, cast, finding_ids, normal

import bf16cli

WEIGHT = normal((1024, 256), scale=0.02) * np.exp(normal((1024, 1), 1, 0.3))
BEYOND, DIFFERS, MOVED = "beyond-the-format", "unquantised-differs", "moved-scales"
ASSUMED = "assumed-architecture"


def judged(got, original, **options):
    report = bf16cli.compare(got, original, **options)
    return report.verdict, finding_ids(report.to_dict())


@pytest.mark.parametrize(
    "folder",
    [
        *("ct_fp8_row", "ct_fp8_tensor", "ct_mxfp4", "ct_mxfp6", "ct_mxfp8", "ct_nvfp4"),
        *("modelopt_fp8", "modelopt_nvfp4"),
    ],
)
def test_the_recorded_checkpoints_pass_even_strictly(folder):
    original = FORMATS / "llama_original.safetensors"
    assert judged(FORMATS / folder, original, strict=True) == ("close", [])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [1, 1e-5, 1e4])
def test_outliers_and_dead_rows_are_no_fault(scheme, size):
    weight = WEIGHT * np.exp(normal(256, 2)) * np.float32(size)
    weight[3], weight[4], weight[9, 9] = 0, weight[4] * 1e-12, 20 * size
    assert judged(quantised(weight, scheme), {"l.weight": weight}, strict=True) == ("close", [])


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("where", "factor"),
    [
        (np.s_[:], 1.08),
        (np.s_[700], 0),
        (np.s_[700], 1.6),
        (np.s_[700], -1),
        (np.s_[:, 9], 0),
        (np.s_[700, 64:96], 2),
        (np.s_[700, 64:96], 0.5),
    ],
)
def test_a_few_bad_parts_do_not_hide(scheme, where, factor):
    weight = WEIGHT.copy()
    weight[where] *= factor
    report = bf16cli.compare(quantised(weight, scheme), {"l.weight": WEIGHT})
    assert (report.verdict, finding_ids(report.to_dict())) == ("fail", [BEYOND])
    if scheme != "fp8_block" and weight[where].size < weight.size:
        assert report.failures == weight[where].size


def test_the_plot_marks_the_tensor_that_fails(tmp_path):
    pytest.importorskip("matplotlib")
    from bf16cli.commands.compare.plot import quantised_figure

    got = quantised(WEIGHT * 1.5, "fp8_row")
    report = bf16cli.compare(got, {"l.weight": WEIGHT}, plot=tmp_path / "errors.png")
    (axes,) = quantised_figure(report).axes
    assert axes.collections[1].get_offsets().tolist() == [[0, report.tensors[0].rel_l2]]


def test_a_small_factor_fails_and_a_tolerance_decides():
    got = quantised(WEIGHT, "fp8_block")
    got["l.weight_scale"][3, 1] *= 1.03
    assert judged(got, {"l.weight": WEIGHT}) == ("fail", [BEYOND])
    assert judged(got, {"l.weight": WEIGHT}, atol=1) == ("close", [BEYOND])


def test_a_tensor_that_is_not_quantised_may_only_be_rounded():
    table, ids = normal((4096, 8)), np.arange(4)
    original = {"l.weight": WEIGHT, "table": table, "ids": ids}
    got = original | quantised(WEIGHT, "fp8_row")
    assert judged(got | {"table": cast(cast(table, "f16"))}, original) == ("close", [])
    assert judged(got | {"ids": ids + 1}, original) == ("fail", [DIFFERS])
    changed = table.copy()
    changed[7] *= 1.02
    assert judged(got | {"table": changed}, original) == ("fail", [DIFFERS])
    assert judged(got | {"extra": ids}, original)[0] == "usual"


def test_gguf_is_judged_by_its_bits(bf16):
    gguf = pytest.importorskip("gguf")
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_1):
        writer = gguf.GGUFWriter("m.gguf", "llama")
        writer.add_tensor("w", gguf.quants.quantize(WEIGHT, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        other = WEIGHT.copy()
        other[5, :32] *= -1
        assert judged("m.gguf", {"w": WEIGHT}, strict=True) == ("close", [])
        assert judged("m.gguf", {"w": other}) == ("fail", [BEYOND])


@pytest.mark.parametrize(("dtype", "largest"), [(np.int8, 127), (ALL_DTYPES["e5m2"], 57344)])
@pytest.mark.parametrize(("factor", "verdict"), [(1, "close"), (1.2, "fail")])
def test_onnx_is_judged_too_even_in_a_local_function(bf16, dtype, largest, factor, verdict):
    onnx = pytest.importorskip("onnx")
    scale, make = np.abs(WEIGHT).max() / np.float32(largest), onnx.helper
    arrays = {"w": np.rint(WEIGHT / scale).astype(dtype), "s": np.float32(scale * factor)}
    nodes = [
        make.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(x)))
        for name, x in arrays.items()
    ]
    nodes.append(make.make_node("DequantizeLinear", ["w", "s"], ["y"]))
    function = make.make_function("local", "f", [], ["y"], nodes, [])
    onnx.save(make.make_model(make.make_graph([], "g", [], []), functions=[function]), "m.onnx")
    assert judged("m.onnx", {"w": WEIGHT})[0] == verdict


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
def test_calibration_is_usual_and_hides_no_wrong_scale(scheme):
    """As GPTQ does, each column's rounding error is offset in the later columns."""
    inputs = normal((512, 24), 3) @ normal((24, 256), 4) + normal((512, 256), 5)
    inputs *= np.exp(normal(256, 6))
    hessian = (inputs.T @ inputs).astype(float)
    upper = np.linalg.cholesky(np.linalg.inv(hessian + hessian.trace() / 25600 * np.eye(256))).T
    weight, spread, element = WEIGHT.copy(), scales_of(WEIGHT, scheme)[1], SCHEMES[scheme][0]
    for j in range(256):
        held = (weight[:, j] / spread[:, j]).clip(-LARGEST[element], LARGEST[element])
        error = weight[:, j] - cast(held, element) * spread[:, j]
        weight[:, j:] -= np.outer(error, upper[j, j:] / upper[j, j])
    got, original = quantised(weight, scheme, scaled_like=WEIGHT), {"l.weight": WEIGHT}
    assert judged(got, original) == ("usual", [])
    assert bf16cli.compare(got, original, strict=True).reason == "strict"
    got["l.weight_scale"][700] += got["l.weight_scale"][700] if scheme == "fp8_row" else 1
    assert judged(got, original) == ("fail", [BEYOND])


def configured(sides, **config):
    """The original goes into a folder, with its config."""
    got, original = sides
    Path("original").mkdir(exist_ok=True)
    save_file(original, "original/model.safetensors")
    config = {"model_type": "llama", "num_attention_heads": 4} | config
    Path("original/config.json").write_text(json.dumps(config))
    return got, "original"


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp8", "mxfp4"])
@pytest.mark.parametrize("links", [LINKS, LINKS[::2], LINKS[1:2], LINKS[3:]])
@pytest.mark.parametrize(("spread", "offset"), [(0.7, 0), (0.15, 0), (0.7, 1)])
def test_scales_that_offset_each_other_are_taken_out(bf16, scheme, links, spread, offset):
    sides = smoothed(links, scheme, spread, offset)
    verdict, found = judged(*configured(sides, model_type=["llama", "gemma"][offset]))
    # In 4 bits, the columns that were made smaller lose precision.
    assert found == [MOVED] and verdict in ("close", "usual" if scheme == "mxfp4" else "close")


@pytest.mark.parametrize(
    ("links", "mistake"),
    [(LINKS[:1], {"offset": 1}), (LINKS[1:2], {"head": 64}), (LINKS[1:2], {"head": 16})],
)
def test_the_config_chooses_the_reading_and_else_it_is_an_assumption(bf16, links, mistake):
    sides = smoothed(links, "fp8_row", **mistake)
    assert judged(*sides) == ("usual", [MOVED, ASSUMED])
    assert judged(*sides, max_error=0.1, strict=True)[0] != "close"
    assert judged(*configured(sides))[0] == "fail"


@pytest.mark.parametrize(
    "config",
    [{"model_type": "gemma"}, {"model_type": "bart"}, {"do_layer_norm_before": False}],
)
def test_a_norm_of_another_kind_offsets_nothing(bf16, config):
    assert judged(*configured(smoothed(LINKS[:1], "fp8_row"), **config))[0] == "fail"


def linked(source, reader, others=()):
    """The first is divided, and the columns of the second are multiplied."""
    factors = np.exp(normal(64, 9, 0.5))
    original = {
        f"layers.0.{name}.weight": 1 + normal(64, n, 0.1) if "orm" in name else normal((64, 64), n)
        for n, name in enumerate((source, reader, *others))
    }
    first, second, *rest = original.values()
    got = {}
    for name, x in zip(original, [(first.T / factors).T, second * factors, *rest], strict=True):
        got |= quantised(np.ascontiguousarray(x), "fp8_row", name) if x.ndim > 1 else {name: x}
    return got, original


@pytest.mark.parametrize(
    ("layers", "verdict"),
    [
        ((SECOND, UP, ["post_feedforward_layernorm"]), "fail"),
        (("attention.output.LayerNorm", "intermediate.dense"), "fail"),
        (("encoder_attn_layer_norm", "encoder_attn.k_proj"), "fail"),
        ((UP, DOWN, [GATE, "mlp.ffn_sub_norm"]), "fail"),
        ((UP, DOWN, [GATE]), "close"),
        ((UP, DOWN), "usual"),
        (("attn1.to_v", "attn1.to_out.0"), "close"),
        (("attention.self.value", "attention.output.dense"), "close"),
    ],
)
def test_names_tell_which_layers_can_offset(layers, verdict):
    assert judged(*linked(*layers))[0] == verdict


@pytest.mark.parametrize(("activation", "verdict"), [("relu", "close"), ("gelu_new", "fail")])
def test_only_relu_lets_a_factor_through(bf16, activation, verdict):
    assert judged(*configured(linked("fc1", "fc2"), hidden_act=activation))[0] == verdict


@pytest.mark.parametrize(
    ("scheme", "columns", "factor"),
    [("mxfp4", np.s_[::32], 1e3), ("mxfp4", 3, 1e4), ("fp8_row", 3, 1e-7)],
)
def test_smoothing_that_wipes_out_weights_fails(scheme, columns, factor):
    norm, factors = 1 + normal(256, 1, 0.1), np.ones(256, np.float32)
    factors[columns] = factor
    got = quantised(WEIGHT * factors, scheme) | {"norm.weight": norm / factors}
    original = {"l.weight": WEIGHT, "norm.weight": norm}
    assert judged(got, original) == ("fail", [BEYOND, MOVED, ASSUMED])
    limit = 1.5 * bf16cli.compare(quantised(WEIGHT, scheme), {"l.weight": WEIGHT}).rel_error.l2
    assert not bf16cli.compare(got, original, max_error=limit).passed


@pytest.mark.parametrize("scale", [0, 1e-20, np.nan])
def test_allowing_a_cause_allows_no_bad_scale(scale):
    got = quantised(WEIGHT, "fp8_row")
    got["l.weight_scale"][7] = scale
    verdict, found = judged(got, {"l.weight": WEIGHT}, allow=[BEYOND, DIFFERS])
    assert (verdict, found[0]) == ("fail", "bad-scale")


@pytest.mark.parametrize(("value", "verdict"), [(0, "usual"), (9, "fail")])
def test_a_bias_that_the_original_lacks_must_be_zero(value, verdict):
    got = quantised(WEIGHT, "fp8_row") | {"l.bias": np.full(1024, value, np.float32)}
    assert judged(got, {"l.weight": WEIGHT})[0] == verdict


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
@pytest.mark.parametrize(
    ("links", "spoil"),
    [
        ([(FIRST, [])], None),
        ([(None, [Q, K, V])], None),
        ([(FIRST, [Q, K])], None),
        ([(SECOND, [Q, K, V])], None),
        ([(FIRST, [Q, K, V, GATE, UP])], None),
        ([(GATE, [DOWN])], None),
        ([(UP, [])], None),
        ([(UP, []), (None, [DOWN])], None),
        (LINKS, (f"{FIRST}.weight", 9, 2)),
        (LINKS, (f"{FIRST}.weight", 9, 0)),
        (LINKS, (f"{FIRST}.weight", np.s_[:], 1.1)),
        (LINKS, (f"{FIRST}.bias", 9, 2)),
        (LINKS, (f"{V}.bias", 9, 2)),
        (LINKS, (f"{UP}.weight", 9, 2)),
        (LINKS, (f"{UP}.weight", np.s_[:], 1.2)),
        (LINKS, (f"{Q}.weight", 9, 2)),
    ],
)
def test_scales_that_do_not_offset_fail(scheme, links, spoil):
    verdict, found = judged(*smoothed(links, scheme, spoil=spoil))
    assert verdict == "fail" and {BEYOND, DIFFERS} & set(found)


@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
@pytest.mark.parametrize("layer", [UP, DOWN, OUT, Q])
def test_a_layer_that_changed_by_itself_is_blamed_alone(scheme, layer):
    report = bf16cli.compare(*smoothed([], scheme, spoil=(f"{layer}.weight", np.s_[:], 1.2)))
    failed = [row.name for row in report.tensors if row.verdict == "fail"]
    assert (failed, finding_ids(report.to_dict())) == ([f"layers.0.{layer}.weight"], [BEYOND])


def test_layers_of_any_name_may_offset_a_norm():
    norm, factors = 1 + normal(256, 1, 0.1), np.exp(normal(256, 2))
    got = quantised(WEIGHT * factors, "fp8_row") | {"norm.weight": norm / factors}
    assert judged(got, {"l.weight": WEIGHT, "norm.weight": norm}) == ("usual", [MOVED, ASSUMED])


@pytest.mark.parametrize("fault", [None, "g_idx", "scales"])
def test_calibration_does_not_excuse_a_lost_order_or_a_factor(bf16, fault):
    weight, order = WEIGHT[:256], np.random.default_rng(0).permutation(256)
    arrays, config = as_gptq(weight + np.float32(0.003) * normal(weight.shape, 3), order=order)
    if fault:
        stored = arrays[f"l.{fault}"]
        stored[:] = np.sort(stored) if fault == "g_idx" else stored * 0.96
    verdict, _ = judged(saved(arrays, config), {"l.weight": weight})
    assert verdict == ("fail" if fault else "usual")
