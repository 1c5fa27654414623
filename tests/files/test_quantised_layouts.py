"""A quantised tensor is read only in a layout that is known, and nothing beside it is lost."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import ALL_DTYPES, finding_ids, normal

import bf16cli

E4M3 = ALL_DTYPES["e4m3"]
E2M1_VALUES = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
STORED, ONE = normal((8, 16), scale=20).astype(E4M3), np.ones(1, "f4")


def tiled(scales):
    """By the formula for the place of each scale in cuBLAS's tiles."""
    rows, columns = len(scales) + -len(scales) % 128, scales.shape[1] + -scales.shape[1] % 4
    r, c = np.indices(scales.shape)
    places = (r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    flat = np.zeros(rows * columns, scales.dtype)
    flat[places] = scales
    return flat.reshape(rows, columns)


def comfy(scheme, shape):
    """The tensors of a layer as ComfyUI stores it, and its weight with the padding."""
    random, width = np.random.default_rng(0), {"nvfp4": 16, "mxfp8": 32}[scheme]
    padding = [(0, -size % width) for size in shape]
    codes = np.pad(random.integers(0, 16, shape, np.uint8), padding)
    grid = len(codes), codes.shape[1] // width
    if scheme == "nvfp4":
        scales, factor = random.uniform(50, 400, grid).astype(E4M3), np.float32([2**-14])
        layer = {"l.weight": codes[:, ::2] << 4 | codes[:, 1::2], "l.weight_scale_2": factor}
        applied = scales.astype("f4") * factor
    else:
        scales = random.integers(118, 122, grid, np.uint8)
        layer = {"l.weight": E2M1_VALUES[codes].astype(E4M3)}
        applied = np.ldexp(np.float32(1), scales.astype(int) - 127)
    return layer | {"l.weight_scale": tiled(scales)}, E2M1_VALUES[codes] * applied.repeat(width, 1)


def marked(arrays, marker, where=("tensor", "metadata"), module="l"):
    metadata = {"format": "pt"}
    if "tensor" in where:
        arrays = arrays | {"l.comfy_quant": np.frombuffer(json.dumps(marker).encode(), np.uint8)}
    if "metadata" in where:
        metadata["_quantization_metadata"] = json.dumps({"layers": {module: marker}})
    save_file(arrays, "q.safetensors", metadata)
    return "q.safetensors"


def converted(source):
    report = bf16cli.convert(source, "o.safetensors", dtype="f32", force=True)
    return load_file("o.safetensors"), report


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("where", [["tensor"], ["metadata"], ["tensor", "metadata"]])
@pytest.mark.parametrize("shape", [(256, 128), (32, 96), (1184, 160)])
def test_comfyui_gives_its_weights_without_its_markers(bf16, scheme, where, shape):
    layer, weight = comfy(scheme, shape)
    written, report = converted(marked(layer, {"format": scheme}, where))
    assert (list(written), report.findings, len(report.notes)) == (["l.weight"], [], 1)
    np.testing.assert_array_equal(written["l.weight"], weight)
    with safe_open("o.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp8"])
def test_padding_goes_where_the_true_shape_is_known(bf16, scheme):
    layer, padded = comfy(scheme, (40, 70))
    marker, weight = {"format": scheme}, padded[:40, :70]
    written, report = converted(marked(layer, marker))
    assert (written["l.weight"].shape, len(report.notes)) == (padded.shape, 2)
    assert bf16cli.compare("q.safetensors", {"l.weight": weight}).verdict == "exact"
    with pytest.raises(bf16cli.InputError):
        bf16cli.compare("q.safetensors", {"l.weight": weight[:39]})
    written, _ = converted(marked(layer | {"l.bias": normal(40)}, marker))
    np.testing.assert_array_equal(written["l.weight"], padded[:40])
    assert bf16cli.compare("q.safetensors", {"l.weight": weight, "l.bias": normal(40)}).passed
    written, _ = converted(marked(layer, marker | {"orig_shape": [40, 70]}))
    np.testing.assert_array_equal(written["l.weight"], weight)


@pytest.mark.parametrize("where", ["tensor", "metadata"])
@pytest.mark.parametrize(
    ("marker", "named"),
    [
        ({"format": "float8_e4m3fn", "convrot": True}, "convrot"),
        ({"format": "int8_tensorwise"}, "int8_tensorwise"),
        ({"format": "float8_e4m3fn", "full_precision_matrix_mult": True, "convrot": False}, None),
    ],
)
def test_a_rotated_or_unknown_format_is_refused_by_name(bf16, where, marker, named):
    file = marked({"l.weight": STORED, "l.weight_scale": ONE}, marker, [where])
    assert named in bf16.error("scan", file) if named else list(converted(file)[0]) == ["l.weight"]


def test_a_layer_whose_order_is_in_doubt_is_refused(bf16):
    layer, weight = comfy("nvfp4", (128, 64))
    marker = {"format": "nvfp4"}
    assert "l.weight" in bf16.error("scan", marked(layer, marker, ["metadata"], module="other"))
    prefixed = {f"model.{name}": array for name, array in layer.items()}
    written, _ = converted(marked(prefixed, marker, ["metadata"]))
    np.testing.assert_array_equal(written["model.l.weight"], weight)
    save_file(layer, "q.safetensors", {"quantization_config": '{"quant_method": "modelopt"}'})
    assert "ModelOpt" in bf16.error("scan q.safetensors")
    for damaged in ("{", "[]", "{}"):
        save_file(layer, "q.safetensors", {"_quantization_metadata": damaged})
        assert "_quantization_metadata" in bf16.error("scan q.safetensors")
    assert len(bf16cli.scan(layer).notes) == 2


@pytest.mark.parametrize(("joint", "axes"), [("_", (0, 2, 1)), (".", (0, 1, 2))])
def test_gpt_oss_has_the_orientation_of_its_loader(bf16, joint, axes):
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (3, 1000, 5, 16), np.uint8)
    scales = random.integers(118, 122, blocks.shape[:-1], np.uint8)
    values = E2M1_VALUES[np.stack([blocks & 15, blocks >> 4], -1)].reshape(*scales.shape, 32)
    weight = np.ldexp(values, scales[..., None].astype(int) - 127).reshape(3, 1000, 160)
    stored = {f"e.down_proj{joint}blocks": blocks, f"e.down_proj{joint}scales": scales}
    original = {"e.down_proj": weight.transpose(axes)}
    np.testing.assert_array_equal(converted(stored)[0]["e.down_proj"], original["e.down_proj"])
    report = bf16cli.compare(stored, original)
    assert (report.verdict, report.tensors[0].plain_cast_rel_l2) == ("exact", 0)
    scales[1, 700, 3] += 1
    assert bf16cli.compare(stored, original).failures == 32


def test_only_what_belongs_to_a_quantised_layer_is_left_out(bf16):
    dropped = {"a.l.input_scale": ONE, "a.k_scale": ONE, "a.l.v_scale": ONE}
    learned = {
        "a.altup.correct_output_scale": normal(8),
        "input_hidden_states_scale": normal(8),
        "a.q_scale": normal(8),
        "b.input_scale": ONE,
        "b.c.k_scale": ONE,
        "a.l.bias": normal(8),
    }
    written, report = converted({"a.l.weight": STORED, "a.l.weight_scale": ONE} | dropped | learned)
    assert (set(written), set(report.left_out)) == ({"a.l.weight", *learned}, set(dropped))


@pytest.mark.parametrize("dtype", [E4M3, np.int8, np.uint8, np.int32])
@pytest.mark.parametrize(
    "other",
    ["l.weights_scaling_factor", "l.s", "l.alpha", "l.quantizer.scale", "l_scale", "scales.l"],
)
def test_a_narrow_weight_beside_an_unknown_tensor_is_refused(dtype, other):
    with pytest.raises(bf16cli.InputError, match=other):
        bf16cli.scan({"l.weight": np.ones((8, 16), dtype), other: np.ones(8, "f4")})


@pytest.mark.parametrize("other", ["l.weight_offset", "l.svdquant_lora_a", "l.input_scale"])
def test_a_scaled_weight_beside_more_to_apply_is_refused(other):
    with pytest.raises(bf16cli.InputError, match=other):
        bf16cli.scan({"l.weight": STORED, "l.weight_scale": ONE, other: normal(16)})


@pytest.mark.parametrize(
    "others",
    [
        {"l.weight": STORED, "l.bias": normal(8), "norm.scale": normal(8), "l2.scale": ONE},
        {"a.in_proj_weight": STORED, "a.in_proj_bias": normal(8), "a.out.weight": STORED[:4]},
        {"weight": STORED, "x": normal((2, 16)), "out": normal((2, 8))},
    ],
)
def test_a_plain_cast_to_fp8_is_read(others):
    assert bf16cli.scan(others).total.tensors == len(others)


@pytest.mark.parametrize(
    ("stored", "scale"),
    [("l._weight_qdata", "l._weight_scale"), ("e.down_proj", "e.down_proj_weight_scale")],
)
def test_a_refusal_names_the_stored_tensor_and_not_a_missing_one(stored, scale):
    with pytest.raises(bf16cli.InputError, match=f":{stored} "):
        bf16cli.scan({scale: ONE, stored: STORED})


def test_stored_values_without_a_scale_are_not_converted_unasked(bf16):
    stored = np.array([[448, 1]], E4M3)
    save_file({"l.weight": stored}, "w.safetensors")
    save_file({"x": stored}, "x.safetensors")
    commands = ("w.safetensors -", "w.safetensors - --overflow allow", "x.safetensors -")
    assert [bf16("convert", command).status for command in commands] == [2, 0, 0]


@pytest.mark.parametrize(("where", "count"), [(5, 1), (np.s_[3:9], 6), (np.s_[:], 64)])
def test_scan_names_tiny_scales_of_whole_rows(bf16, where, count):
    weight = normal((64, 256))
    scale = np.abs(weight).max(1, keepdims=True) / 448
    layer = {"l.weight": (weight / scale).astype(E4M3), "l.weight_scale": scale}
    scale[where] *= 1e-9
    assert [(f.id, f.count) for f in bf16cli.scan(layer).findings] == [("bad-scale", count)]
    assert not bf16cli.compare(layer, {"l.weight": weight}).passed
    # They may be dead rows, which only the original can tell.
    assert finding_ids(converted(layer)[1].to_dict()) == ["bad-scale"]
    weight[where] *= 1e-9
    report = bf16cli.compare(layer, {"l.weight": weight})
    assert (report.verdict, report.findings) == ("close", [])
