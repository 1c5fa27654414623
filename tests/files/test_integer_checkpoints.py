"""Integer checkpoints read as their own libraries read them, or are refused with the cause."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from integer_layers import CASES, RECORDED, as_awq, as_gptq, dequantised, recorded, saved
from safetensors.numpy import load_file
from support import ALL_DTYPES, finding_ids, normal

import bf16cli
from bf16cli.files.inputs import Inputs
from bf16cli.files.quantised import arrangement
from bf16cli.files.request import ReadOptions

REFUSED = {
    "ct_3_ragged": "3 bits",
    "ct_3_padded_words": "l.weight_packed",
    "autogptq_zero_of_0": "l.qzeros",
}
READABLE = [case for case in CASES if case not in REFUSED]


def weight_of(folder):
    (tensor,) = Inputs(ReadOptions()).source(folder).tensors
    return tensor


def values_of(folder):
    tensor = weight_of(folder)
    return tensor.values(0, tensor.count).reshape(tensor.shape)


@pytest.mark.parametrize("case", READABLE)
def test_any_span_equals_what_the_library_reads(bf16, monkeypatch, case):
    monkeypatch.setattr("bf16cli.tensors.tiling.CHUNK", 200)
    monkeypatch.setattr(arrangement, "_BAND", 100)
    monkeypatch.setattr(arrangement, "_WORTH_SKIPPING", 50)
    tensor, expected = weight_of(saved(*recorded(case))), RECORDED[f"{case}.expected"]
    assert tensor.shape == expected.shape
    # bitsandbytes divides by 127 last.
    rtol = 2.0**-22 if case == "bnb_int8" else 0
    spans = np.sort(np.random.default_rng(0).integers(0, expected.size, (5, 2))).tolist()
    for start, stop in [(0, expected.size), *spans]:
        np.testing.assert_allclose(tensor.values(start, stop), expected.ravel()[start:stop], rtol)
    assert tensor.quantised.bad_scale() is None


@pytest.mark.parametrize("case", REFUSED)
def test_what_libraries_read_in_two_ways_is_refused(bf16, case):
    assert REFUSED[case] in bf16.error("convert", saved(*recorded(case)), "out/")
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize(
    "case",
    [
        *("ct_4", "ct_4_symmetric", "ct_scattered", "ct_4_in_bytes", "ct_int8_scattered"),
        *("autogptq_4_32", "autogptq_4_row", "awq_32", "mlx_4", "mlx_mxfp4", "mlx_nvfp4"),
        *("bnb_nf4", "bnb_nf4_nested", "bnb_nf4_in_bf16"),
    ],
)
def test_a_missing_or_misshapen_tensor_never_gives_other_weights(bf16, case):
    arrays, config = recorded(case)
    expected = values_of(saved(arrays, config))
    for name, array in arrays.items():
        flat = np.atleast_1d(array)
        for spoiled in (None, flat[:-1], flat[..., 1:], flat[None, None], flat.astype(bool)):
            changed = {k: v for k, v in (arrays | {name: spoiled}).items() if v is not None}
            try:
                values = values_of(saved(changed, config))
            except bf16cli.InputError:
                continue
            np.testing.assert_array_equal(values.ravel(), expected.ravel(), err_msg=name)


def test_a_truncated_file_is_refused(bf16):
    file = Path(saved(*recorded("awq_32")), "model.safetensors")
    file.write_bytes(file.read_bytes()[:-9])
    assert "truncated" in bf16.error("scan m")


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("autogptq_4_32", {"checkpoint_format": "marlin"}, "marlin"),
        ("autogptq_4_32", {"format": "gptq_p"}, "gptq_p"),
        ("autogptq_4_32", {"is_marlin_format": True}, "marlin"),
        ("autogptq_4_32", {"pack_dtype": "int16"}, "int16"),
        ("autogptq_4_32", {"meta": {"rotation": "hadamard"}}, "hadamard"),
        ("autogptq_4_32", {"bits": 5}, "bits 5"),
        ("autogptq_4_32", {"bits": 8}, "l.qweight"),
        ("autogptq_4_32", {"bits": [4]}, "bits"),
        ("autogptq_4_32", {"group_size": 64}, "l.scales"),
        ("autogptq_4_32", {"group_size": 40}, "l.g_idx"),
        ("autogptq_4_32", {"group_size": 0}, "group_size 0"),
        ("autogptq_4_32", {"quant_method": "auto-round"}, "auto-round"),
        ("awq_32", {"version": "GEMV"}, "gemv"),
        ("awq_32", {"backend": "llm-awq"}, "llm-awq"),
        ("awq_32", {"zero_point": False}, "zero_point"),
        ("awq_32", {"group_size": -1}, "group_size -1"),
        ("ct_4", {"format": "marlin-24"}, "marlin-24"),
        ("mlx_4", {"mode": "ternary"}, "ternary"),
        ("mlx_4", {"bits": 8}, "l.scales"),
        ("mlx_nvfp4", {"l": {"mode": "nvfp4", "global_scale": True}}, "global_scale"),
    ],
)
def test_another_variant_or_a_config_that_does_not_fit_is_named(bf16, case, change, named):
    arrays, config = recorded(case)
    for entries in config.values():
        entries.update(change)
    assert named in bf16.error("scan", saved(arrays, config))


@pytest.mark.parametrize("case", ["ct_4", "autogptq_4_32", "awq_32", "mlx_4"])
def test_packed_words_need_their_config(bf16, case):
    assert "config.json" in bf16.error("scan", saved(recorded(case)[0], {}))


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        ("autogptq_4_32", "l.g_idx", np.arange(96, dtype="i4")),
        ("ct_4", "l.weight_shape", np.array([32, -96])),
        ("bnb_int8", "l.weight_format", np.uint8(2)),
        ("bnb_nf4", "l.weight.quant_map", np.full(16, np.nan, "f4")),
        ("bnb_nf4", "l.weight.quant_state.bitsandbytes__nf4", np.frombuffer(b"[1]", "u1")),
        ("ct_4", "l.pre_quant_scale", np.ones(96, "f4")),
    ],
)
def test_a_damaged_or_unknown_part_is_named(bf16, case, name, value):
    arrays, config = recorded(case)
    assert name in bf16.error("scan", saved(arrays | {name: value}, config))


def renamed(case, module):
    return {module + name[1:]: array for name, array in recorded(case)[0].items()}


def test_layers_may_differ_in_their_bits_and_groups(bf16):
    def check(first, second, config):
        bf16cli.convert(
            saved(renamed(first, "a") | renamed(second, "b"), config), "o/", dtype="f32", force=True
        )
        weights = load_file("o/model.safetensors")
        assert list(weights) == ["a.weight", "b.weight"]
        for case, weight in zip((first, second), weights.values(), strict=True):
            np.testing.assert_array_equal(weight, RECORDED[f"{case}.expected"])
        assert json.loads(Path("o/config.json").read_text()) == {}

    config = recorded("mlx_4")[1]
    for other in ("mlx_6", "mlx_mxfp4"):
        config["quantization"]["b"] = recorded(other)[1]["quantization"]
        check("mlx_4", other, config)
    config = recorded("autogptq_4_32")[1]
    config["quantization_config"]["dynamic"] = {"+:b": {"bits": 8}}
    check("autogptq_4_32", "autogptq_8_32", config)
    config, other = (recorded(case)[1]["quantization_config"] for case in ("ct_4", "ct_8"))
    config["config_groups"]["group_1"] = other["config_groups"]["group_0"] | {"targets": ["b"]}
    check("ct_4", "ct_8", {"quantization_config": config})


def test_only_the_side_file_may_tell_gptqs_format(bf16):
    arrays, config = recorded("gptqmodel_4_v2")
    whole = dict(config["quantization_config"])
    del config["quantization_config"]["checkpoint_format"]
    for main in (config, {}):
        Path(saved(arrays, main), "quantize_config.json").write_text(json.dumps(whole))
        np.testing.assert_array_equal(values_of("m"), RECORDED["gptqmodel_4_v2.expected"])
    assert "quantize_config.json" in bf16.json("convert m out/")["left_out"]


@pytest.mark.parametrize("case", ["autogptq_4_32", "bnb_nf4"])
def test_gpt2s_layers_get_their_orientation_back(bf16, case):
    folder = saved(renamed(case, "h.0.mlp.c_fc"), recorded(case)[1] | {"model_type": "gpt2"})
    np.testing.assert_array_equal(values_of(folder), RECORDED[f"{case}.expected"].T)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("awq_32", "l.scales"),
        ("mlx_4", "l.biases"),
        ("bnb_int8", "l.SCB"),
        ("ct_4", "l.weight_scale"),
    ],
)
def test_a_bad_scale_is_named(bf16, case, name):
    arrays, config = recorded(case)
    arrays[name].flat[3] = np.inf
    finding = bf16.json("scan", saved(arrays, config))["findings"][0]
    assert finding["id"] == "bad-scale" and name in finding["message"]


@pytest.mark.parametrize(
    ("scale", "others", "method"),
    [
        ("l.scale", {}, "fp8"),
        ("l.qscale_weight", {"l.qscale_act": np.float32(3)}, None),
        ("l.scale_weight", {"scaled_fp8": np.zeros(2, ALL_DTYPES["e4m3"])}, None),
    ],
)
def test_fp8_scales_of_other_names(bf16, scale, others, method):
    stored = np.array([[448, 1], [2, -3]], ALL_DTYPES["e4m3"])
    config = {"quantization_config": {"quant_method": method}} if method else {}
    saved({"l.weight": stored, scale: np.float32(0.5), **others}, config)
    assert values_of("m").tolist() == [[224, 0.5], [1, -1.5]]
    assert "missing-scale" not in finding_ids(bf16.json("scan m"))


@pytest.mark.parametrize("pack", [as_gptq, as_awq])
def test_memory_does_not_grow_with_a_transposed_weight(bf16, monkeypatch, pack):
    monkeypatch.setattr(arrangement, "_BAND", 1 << 17)
    tile = normal((64, 128))
    arrays, config = pack(tile)
    arrays = {k: np.tile(v, (32, 64)) for k, v in arrays.items() if v.ndim == 2}
    tensor = weight_of(saved(arrays, config))
    expected = np.tile(dequantised(tile), 32).ravel()
    tracemalloc.start()
    try:
        for start in range(0, tensor.count, expected.size):
            assert np.array_equal(tensor.values(start, start + expected.size), expected)
        # The packed weight alone takes 8 MiB.
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()
