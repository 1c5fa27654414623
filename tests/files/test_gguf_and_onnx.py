import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import FORMATS, finding_ids, normal

import bf16cli

MODELS = {"gguf": "gguf/model.gguf", "onnx": "onnx/model.onnx"}


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.mark.parametrize("path", [*MODELS.values(), "onnx_external/model.onnx"])
def test_every_tensor_equals_its_recording(bf16, path):
    library = Path(path).suffix[1:]
    pytest.importorskip(library)
    assert bf16("convert", FORMATS / path, "o.safetensors --dtype f32").status == 0
    ours, expected = load_file("o.safetensors"), np.load(FORMATS / f"{library}.expected.npz")
    assert sorted(ours) == sorted(expected)
    for name in expected:
        np.testing.assert_array_equal(ours[name], expected[name], strict=True)


@pytest.mark.parametrize("library", MODELS)
def test_a_missing_extra_is_named(bf16, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install {library}" in bf16.error("scan", FORMATS / MODELS[library])


@pytest.mark.parametrize("library", MODELS)
def test_a_truncated_file_is_refused(bf16, library):
    pytest.importorskip(library)
    whole = (FORMATS / MODELS[library]).read_bytes()
    for size in (10, 100, 1000, len(whole) - 50):
        Path(f"m.{library}").write_bytes(whole[:size])
        assert "truncated" in bf16.error(f"scan m.{library}")


def test_gguf_steps_over_a_vocabulary_and_finds_a_bad_scale(bf16):
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quants.quantize(normal(128).reshape(2, 64), kind)
    blocks[1, :2] = 0xFF
    writer = gguf.GGUFWriter("m.gguf", "llama")
    writer.add_token_list([f"token {n}" for n in range(1000)])
    writer.add_token_scores([0.5] * 1000)
    writer.add_tensor("blk.0.w", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    report = bf16.json("scan m.gguf")
    assert (report["tensors"][0]["dtype"], report["total"]["nan"]) == ("Q8_0", 32)
    assert finding_ids(report)[0] == "bad-scale"


@pytest.mark.parametrize("location", ["../model.onnx.data", "link", "absolute"])
def test_external_data_must_lie_in_the_models_folder(bf16, onnx, tmp_path, location):
    model = onnx.load(FORMATS / "onnx_external/model.onnx", load_external_data=False)
    outside = shutil.copy(FORMATS / "onnx_external/model.onnx.data", tmp_path)
    Path("m").mkdir()
    Path("m/link").symlink_to(outside)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = outside if location == "absolute" else location
    Path("m/model.onnx").write_bytes(model.SerializeToString())
    assert "outside its folder" in bf16.error("scan m/model.onnx")


def saved_graph(onnx, node, **arrays):
    output = onnx.helper.make_empty_tensor_value_info("y")
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [output], constants))
    onnx.save(model, "m.onnx")
    return model


@pytest.mark.parametrize(
    ("shape", "options"),
    [((), {}), ((6,), {}), ((4,), {"axis": 0}), ((4, 2, 3), {"block_size": 4})],
)
def test_dequantize_linear_equals_onnxs_own(bf16, onnx, shape, options):
    from onnx.reference import ReferenceEvaluator

    rng = np.random.default_rng(0)
    node = onnx.helper.make_node("DequantizeLinear", ["w", "s", "z"], ["y"], **options)
    stored, zero = (rng.integers(-100, 100, size).astype(np.int8) for size in ((4, 6, 3), shape))
    model = saved_graph(onnx, node, w=stored, s=np.asarray(rng.random(shape), "f4"), z=zero)
    (expected,) = ReferenceEvaluator(model).run(None, {})
    np.testing.assert_array_equal(bf16cli.cast("m.onnx", "f32"), expected)


def test_weights_of_an_integer_operator_are_refused(bf16, onnx):
    node = onnx.helper.make_node("MatMulInteger", ["x", "w"], ["y"])
    saved_graph(onnx, node, w=np.ones((2, 2), np.int8), bias=normal(2))
    assert "MatMulInteger" in bf16.error("scan m.onnx")


def test_each_branch_of_an_if_has_its_own_constants(bf16, onnx):
    from onnx.reference import ReferenceEvaluator

    def branch(stored, scale):
        node = onnx.helper.make_node("DequantizeLinear", [stored, "s"], ["y"])
        return saved_graph(onnx, node, **{stored: np.int8([1, 2]), "s": np.float32(scale)}).graph

    for first, second, names in (("v", "w", ("v", "w")), ("w", "w", ("w", "w#2"))):
        branches = {"else_branch": branch(first, 0.5), "then_branch": branch(second, 8)}
        model = saved_graph(onnx, onnx.helper.make_node("If", ["c"], ["y"], **branches))
        assert bf16("convert m.onnx o.safetensors --dtype f32 --force").status == 0
        ours = load_file("o.safetensors")
        assert sorted(ours) == list(names)
        for condition, name in zip((False, True), names, strict=True):
            (expected,) = ReferenceEvaluator(model).run(None, {"c": np.array(condition)})
            np.testing.assert_array_equal(ours[name], expected)


def test_an_onnx_scale_is_left_out_with_a_note_unless_it_has_another_use(bf16, onnx):
    node = onnx.helper.make_node("DequantizeLinear", ["w", "s"], ["y"])
    model = saved_graph(onnx, node, w=np.int8([1, 2]), s=np.float32(0.5))
    assert "scales and zero points: 1 constant" in bf16("scan m.onnx").err
    model.graph.node.append(onnx.helper.make_node("Add", ["y", "s"], ["z"]))
    onnx.save(model, "m.onnx")
    assert {tensor["name"] for tensor in bf16.json("scan m.onnx")["tensors"]} == {"w", "s"}
