"""All of a folder's weights are read, and a converted folder is a whole model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import FORMATS, normal

import bf16cli

WEIGHTS = "diffusion_pytorch_model.safetensors"


def made(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content) if isinstance(content, str) else save_file(content, path)
    return folder


def files_in(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


def weights(seed=0):
    return {"w": normal(8, seed)}


@pytest.mark.parametrize("root", [{}, {"model.safetensors": weights()}])
@pytest.mark.parametrize("name", ["2_Dense/model.safetensors", f"unet/inner/{WEIGHTS}"])
def test_subfolders_are_compared(bf16, root, name):
    first, second = made("a", root | {name: weights()}), made("b", root | {name: weights(1)})
    tensor = f"{Path(name).parent.as_posix()}/w"
    assert bf16cli.compare(first, first).verdict == "exact"
    assert not bf16cli.compare(first, second).passed
    assert {row.name for row in bf16cli.scan(first).tensors} == {tensor, *["w"] * len(root)}
    np.testing.assert_array_equal(bf16cli.cast(f"b:{tensor}", "f32"), weights(1)["w"])


@pytest.mark.parametrize(
    "other",
    ["head.safetensors", "mm_projector.bin", "head.pt", "sub/tf_model.h5", "adapter_model.bin"],
)
def test_weights_that_would_be_left_out_are_refused(bf16, other):
    made("m", {"model.safetensors": weights(), other: "weights"})
    for command in ("scan m", "compare m m", "convert m out/"):
        assert Path(other).name in bf16.error(command)
    assert bf16("scan m/model.safetensors").status == 0


@pytest.mark.parametrize("stray", ["model-00003-of-00003.safetensors", "model.safetensors"])
def test_a_file_that_the_index_does_not_list_is_refused(bf16, stray):
    shutil.copytree(FORMATS / "deepseek_fp8", "m")
    assert stray in bf16.error("scan", made("m", {stray: weights()}))


def test_copies_and_a_trainers_state_are_named(bf16):
    spare = ["model.fp16.safetensors", "onnx/model.onnx", "optimizer.pt", "pytorch_model.bin"]
    made("m", {"model.safetensors": weights(), ".cache/x.bin": "", **dict.fromkeys(spare, "")})
    report = bf16cli.convert("m", "out/")
    assert (sorted(report.left_out), list(files_in("out"))) == (spare, ["model.safetensors"])
    assert all(name in " ".join(bf16cli.scan("m").notes) for name in spare)


@pytest.mark.parametrize(
    "name",
    [
        *("head.sft", "head.weights", ".head", "head.npy", "model.ema.safetensors"),
        *("model.2.safetensors", "onnx/head.safetensors", "onnx/head"),
    ],
)
def test_other_weights_are_refused_whatever_their_name(bf16, name):
    made("m", {"model.safetensors": weights(), name: weights(1)})
    for command in ("compare m m", "convert m out/"):
        assert name in bf16.error(command)


def test_a_copy_is_confirmed_by_its_values(bf16):
    half = weights()["w"].astype("f2")
    made("m", {"model.safetensors": weights(), "model.fp16.safetensors": {"w": half, "tied": half}})
    assert bf16cli.compare("m", "m").verdict == "exact"
    assert bf16cli.convert("m", "out/").left_out == ["model.fp16.safetensors"]


@pytest.mark.parametrize(
    ("source", "stale"),
    [
        ("m", {"vae/model.safetensors": weights()}),
        ("m", {"head.sft": weights()}),
        ("m/model.safetensors", {"config.json": '{"quantization_config": {}}'}),
    ],
)
def test_force_leaves_no_stale_mix(bf16, source, stale):
    made("m", {"model.safetensors": weights()})
    before = files_in(made("out", stale))
    assert next(iter(stale)) in bf16.error("convert", source, "out/ --force")
    assert files_in("out") == before


def test_a_config_and_an_index_keep_what_a_loader_needs(bf16):
    index = {"metadata": {"total_parameters": 8}, "weight_map": {"w": "a.safetensors"}}
    files = {"model.safetensors.index.json": json.dumps(index), "a.safetensors": weights()}
    bf16cli.convert(made("m", files | {"config.json": '{"model_type": "x"}'}), "o/", dtype="e4m3")
    written = {name: json.loads(text) for name, text in files_in("o").items() if "json" in name}
    assert written["config.json"]["dtype"] == "bfloat16"
    metadata = written["model.safetensors.index.json"]["metadata"]
    assert metadata == {"total_parameters": 8, "total_size": 8}


def test_a_converted_folder_has_the_same_files_and_true_configs(bf16):
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "size": 3}
    files = {"model_index.json": "{}", "tokenizer/vocab.txt": "a", f"unet/{WEIGHTS}": weights()}
    made("m", files | {"unet/config.json": json.dumps(config)})
    shutil.copytree(FORMATS / "modelopt_nvfp4", "m/text")
    report = bf16cli.convert("m", "out", dtype="f16")
    before, after = files_in("m"), files_in("out")
    assert set(before) - set(after) == {"text/hf_quant_config.json"} <= set(report.left_out)
    assert set(after) <= set(before) and after["tokenizer/vocab.txt"] == b"a"
    true = {"torch_dtype": "float16", "text_config": {"dtype": "float16"}, "size": 3}
    assert json.loads(after["unet/config.json"]) == true
    text = json.loads(before["text/config.json"]) | {"dtype": "float16"}
    del text["quantization_config"]
    assert json.loads(after["text/config.json"]) == text
    np.testing.assert_array_equal(
        load_file(f"out/unet/{WEIGHTS}")["w"], weights()["w"].astype("f2")
    )
    assert "tokenizer/vocab.txt" in bf16cli.convert("m", "one.safetensors").left_out


def test_nothing_in_a_folder_is_overwritten_unasked(bf16):
    made("m", {"model.safetensors": weights(), "sub/model.safetensors": weights(), "a.txt": "new"})
    made("out", {"a.txt": "precious", "b.txt": "precious"})
    before = files_in(".")
    assert "a.txt" in bf16.error("convert m out")
    for inside in ("m", "m/sub"):
        bf16.error("convert m", inside, "--force")
    assert files_in(".") == before
    assert bf16("convert m out --force").status == 0
    assert (Path("out/a.txt").read_text(), Path("out/b.txt").read_text()) == ("new", "precious")


def test_a_pickled_model_takes_the_name_that_loaders_seek(bf16, torch):
    Path("m/2_Dense").mkdir(parents=True)
    for name in ("pytorch_model.bin", "2_Dense/pytorch_model.bin"):
        torch.save({"w": torch.ones(2)}, f"m/{name}")
    bf16cli.convert("m", "out/")
    assert set(files_in("out")) == {"model.safetensors", "2_Dense/model.safetensors"}


def test_a_link_to_an_enclosing_folder_is_refused(bf16):
    Path(made("m", {"model.safetensors": weights()}), "loop").symlink_to(".")
    assert "loop" in bf16.error("scan m")


def test_convert_leaves_out_the_exports_for_other_runtimes(bf16):
    Path("m/onnx").mkdir(parents=True)
    save_file({"w": normal(8)}, "m/model.safetensors")
    for export in ("tf_model.h5", "onnx/model.onnx"):
        Path("m", export).write_bytes(b"of another runtime")
    assert sorted(bf16.json("convert m out/")["left_out"]) == ["onnx/model.onnx", "tf_model.h5"]
    assert bf16("compare out m").status == 2
