"""Where stored values may not be the weights, or a figure would mislead, the product says so."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ALL_DTYPES, FORMATS, finding_ids, normal

import bf16cli

E4M3 = ALL_DTYPES["e4m3"]
WEIGHT = normal(256 * 256, scale=0.02).reshape(256, 256)


def fp8_blocks(weight=WEIGHT):
    blocks = weight.reshape(2, 128, 2, 128)
    scales = np.abs(blocks).max(axis=(1, 3), keepdims=True) / 448
    stored = (blocks / scales).astype(E4M3).reshape(weight.shape)
    return {"l.weight": stored, "l.weight_scale_inv": scales.reshape(2, 2)}


def mxfp8(weight=WEIGHT):
    blocks = weight.reshape(len(weight), -1, 32)
    powers = np.frexp(np.abs(blocks).max(axis=2))[1] - 8
    stored = np.ldexp(blocks, -powers[..., None]).astype(E4M3).reshape(weight.shape)
    return {"l.weight": stored, "l.weight_scale": (powers + 127).astype(np.uint8)}


def saved(folder, arrays, **config):
    Path(folder).mkdir(exist_ok=True)
    save_file(arrays, f"{folder}/model.safetensors")
    if config:
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def flowed(screen):
    return " ".join(screen.split())


@pytest.mark.parametrize(
    "name", ["input_quantizer._pre_quant_scale", "weight_quantizer._amax", "act_scales", "s"]
)
def test_what_may_be_another_scale_of_a_layer_is_refused(bf16, name):
    saved("m", fp8_blocks() | {f"l.{name}": np.ones(256, np.float32)})
    assert name in bf16.error("convert m out/")


def test_a_size_of_block_is_not_guessed_in_silence(bf16):
    weight, scale = np.ones((192, 128), E4M3), np.float32([[1], [2]])
    assert len(bf16cli.scan({"l.weight": weight, "l.weight_scale_inv": scale}).notes) == 2
    layer = {"l.weight": weight, "l.weight_scale": scale}
    assert "l.weight_scale" in bf16.error("scan", saved("m", layer))
    saved("m", layer, quant_method="fp8", weight_block_size=[96, 128])
    assert bf16cli.cast("m:l.weight", "f32")[95:97, 0].tolist() == [1, 2]


def test_a_shard_is_refused_if_the_index_puts_its_scale_elsewhere(bf16):
    files = {"l.weight": "a.safetensors", "l.weight_scale_inv": "b.safetensors"}
    for name, array in fp8_blocks().items():
        save_file({name: array}, files[name])
    assert finding_ids(bf16.json("scan a.safetensors")) == ["missing-scale"]
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for operand in ("a.safetensors", "a.safetensors:l.weight"):
        error = bf16.error("convert", operand, "x.safetensors")
        assert "l.weight_scale_inv" in error and "give its folder" in error
    assert bf16.json("scan .")["findings"] == []


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        (["TRT_FP8DequantizeLinear w s"], "TRT_FP8DequantizeLinear"),
        (["Cast w", "Mul y0 s"], "Cast"),
        (["DequantizeLinear w s", "DequantizeLinear w t"], "2 different ways"),
        (["DequantizeLinear w s", "MatMul x w"], "MatMul"),
        (["DequantizeLinear w s", "DequantizeLinear w s", "Cast mask"], None),
    ],
)
@pytest.mark.parametrize("dtype", [E4M3, np.int8])
def test_a_narrow_onnx_weight_needs_one_known_meaning(bf16, nodes, named, dtype):
    onnx = pytest.importorskip("onnx")
    arrays = {"w": np.full((2, 2), 4, dtype), "s": np.float32(0.5), "t": np.float32(5)}
    arrays["mask"] = np.eye(2, dtype=np.uint8)
    constants = [onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in arrays.items()]
    made = [
        onnx.helper.make_node(op, inputs, [f"y{number}"])
        for number, (op, *inputs) in enumerate(map(str.split, nodes))
    ]
    onnx.save(
        onnx.helper.make_model(onnx.helper.make_graph(made, "g", [], [], constants)), "m.onnx"
    )
    if named:
        assert named in bf16.error("convert m.onnx x.safetensors")
    else:
        assert bf16cli.cast("m.onnx:w").tolist() == [[2, 2], [2, 2]]
        assert bf16.json("convert m.onnx x.safetensors")["left_out"] == ["graph"]


def test_what_does_not_pair_fails(bf16):
    got, wide = saved("q", fp8_blocks() | {"n": WEIGHT[:2]}), WEIGHT[:2].T.copy()
    assert not bf16cli.compare(got, {"l.weight": WEIGHT, "n": WEIGHT[:2], "m": wide}).passed
    assert bf16cli.compare(got, {"l.weight": WEIGHT}).passed
    result = bf16("compare q", saved("o", {"l.weight": WEIGHT, "n": wide}), "--rtol 9")
    assert result.status == 1
    assert "(transposed)" in result.out and "Every element" not in result.out
    assert "transposed" in bf16.error("compare q", saved("o", {"n": wide}))


def test_compare_names_a_changed_plain_tensor_and_swapped_operands(bf16):
    got = fp8_blocks() | {"n": WEIGHT[0]}
    for factor, ids in ((1.001, []), (2, ["unquantised-differs"])):
        report = bf16cli.compare(got, {"l.weight": WEIGHT, "n": WEIGHT[0] * factor})
        assert finding_ids(report.to_dict()) == ids
    assert "swap" in " ".join(bf16cli.compare({"l.weight": WEIGHT}, fp8_blocks()).notes)


def test_old_weights_are_not_left_beside_new_ones(bf16):
    plain, sharded = saved("plain", {"w": WEIGHT}), FORMATS / "deepseek_fp8"
    for out, first, second in (("a/", plain, sharded), ("b/", sharded, plain)):
        assert bf16("convert", first, out).status == 0
        before = sorted(Path(out).iterdir())
        assert before[-1].name in bf16.error("convert", second, out, "--force")
        assert sorted(Path(out).iterdir()) == before


@pytest.mark.parametrize(
    ("make", "bad"), [(fp8_blocks, v) for v in (50, 1, 1e-30, 0)] + [(mxfp8, 0), (mxfp8, 127)]
)
def test_a_scale_far_from_the_others_leads_the_screen_and_stops_convert(bf16, make, bad):
    arrays = make()
    arrays[max(arrays)][1, 1] = bad
    place, model = f"{max(arrays)}[1,1]", saved("m", arrays)
    original = saved("o", {"l.weight": WEIGHT})
    for command in (f"scan {model}", "scan m --dtype f16,mxfp4", f"compare m {original}"):
        assert place in bf16(command).out.splitlines()[2]
    assert place in bf16.error("convert m x.safetensors")
    assert place in bf16("convert m x.safetensors --overflow allow").out


@pytest.mark.parametrize("make", [fp8_blocks, mxfp8])
@pytest.mark.parametrize(
    ("where", "factor"),
    [((5, 5), 1e5), (np.s_[:128], 1e-20), (np.s_[:, :128], 1e-20), (np.s_[7], 50)],
)
def test_outliers_and_dead_channels_are_no_bad_scales(make, where, factor):
    weight = WEIGHT.copy()
    weight[where] *= factor
    assert "bad-scale" not in finding_ids(bf16cli.scan(make(weight)).to_dict())


def test_short_blocks_explain_their_bits():
    report = bf16cli.scan(WEIGHT.reshape(256, 256, 1, 1), dtype="fp8_block")
    assert (report.total.bits_per_weight, finding_ids(report.to_dict())) == (40, ["short-blocks"])
    assert bf16cli.scan(WEIGHT.reshape(4, 128, 128), dtype="fp8_block").findings == []


def test_stuck_is_a_share_of_the_steps_and_their_tensor_is_listed(bf16):
    save_file({"w": WEIGHT, "norm": np.ones(32, "f4")}, "m.safetensors")
    save_file({"norm": np.full(32, 1e-6, "f4")}, "u.safetensors")
    command = "scan m.safetensors --update u.safetensors --top 1 --dtype"
    lines = [line.split() for line in bf16(command, "bf16,mxfp4").out.splitlines() if line]
    assert [words[-1] for words in lines if words[0] in ("bf16", "mxfp4")] == ["100%", "100%"]
    assert "norm" in [words[0] for words in lines]
    assert "norm f32" in bf16(command, "mxfp4").out


def test_gguf_metadata_is_named_as_left_out(bf16):
    pytest.importorskip("gguf")
    screen = bf16("convert", FORMATS / "gguf/model.gguf", "x.safetensors").out
    assert "general.architecture" in screen and "config.json" not in screen


def test_a_rotated_checkpoint_is_refused(bf16):
    assert bf16("scan", saved("m", fp8_blocks(), transform_config={})).status == 0
    saved("m", fp8_blocks(), transform_config={"config_groups": {"u": {"type": "hadamard"}}})
    assert "transform_config" in bf16.error("convert m x.safetensors")


def test_a_config_does_not_describe_a_table_beside_it(bf16):
    saved("m", {"w": WEIGHT}, quant_method="gptq")
    Path("m/model_outputs.csv").write_text("pred,target\n0.5,1\n0.25,0\n")
    assert bf16.json("scan m/model_outputs.csv")["total"]["count"] == 4
    assert "gptq" in bf16.error("scan m")


def test_a_scale_can_be_named_without_its_weight(bf16):
    save_file({"l.weight_scale": np.float32([0.5, 2])}, "shard.safetensors")
    Path("t.csv").write_text("weight,weight_scale\n3,0.5\n4,2\n")
    for operand in ("shard.safetensors:l.weight_scale", "t.csv:weight_scale"):
        assert bf16cli.cast(operand).tolist() == [0.5, 2]
    assert "l.weight, which is missing" in bf16.error("scan shard.safetensors")


def test_advice_fits_an_outlier():
    weight = WEIGHT.copy()
    weight[5, 5] = 3000
    flattered, finding = bf16cli.scan(weight, dtype="fp8_tensor").findings
    assert flattered.id == "flattered"
    assert "3,000" in finding.message and "fp8_block" in finding.message
    report = bf16cli.scan(weight, dtype="mxfp6")
    assert report.total.clipped and "clipped" not in finding_ids(report.to_dict())


@pytest.mark.parametrize(
    ("stored", "others", "named"),
    [
        (("l.weight", E4M3), ["l.qscale_act", "l.qscale_weight"], "l.qscale_weight"),
        (("l.weight_packed", "i4"), ["l.weight_scale"], "l.weight_packed is"),
        (("l.q_weight", "i4"), ["l.q_scale_max"], "l.q_weight is"),
        (("l.weight", E4M3), ["l.weight_scale_inv"], "config.json"),
    ],
)
def test_a_refusal_names_the_cause(bf16, stored, others, named):
    arrays = {name: np.ones((3, 3), "f4") for name in others}
    arrays |= {stored[0]: np.ones((8, 8), stored[1]), "l.weight_shape": np.array([8, 8])}
    assert named in bf16.error("scan", saved("m", arrays))


def test_an_underflowing_scale_and_a_vague_name_are_explained(bf16):
    for name in ("nvfp4", "fp8_row"):
        assert "scale underflows" in flowed(bf16("encode 1e-44 0 --dtype", name).out)
    assert "from e4m3, e5m2, fp8_tensor" in bf16.error("scan 1 --dtype fp8")


def test_the_plot_keeps_its_medians_beside_a_nan():
    pytest.importorskip("matplotlib")
    from bf16cli.commands.scan.plot import scan_figure

    model = {"a": WEIGHT, "b": np.array([[np.nan, 1]], "f4")}
    costs, tensors = scan_figure(bf16cli.scan(model, dtype="fp8_row,fp8_block").formats).axes
    assert [line.get_ydata()[0] for line in costs.lines] == pytest.approx([0.026] * 2, abs=0.001)
    assert len({line.get_xdata()[0] for line in tensors.lines}) == 4
