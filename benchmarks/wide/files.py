"""Checkpoints, text, `convert` and plots. The peer uses the file's own library."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from integer_checkpoints import LAYOUTS
from plain import MILLION, cast_error, to_bf16
from safetensors.torch import load_file, save_file
from timing import Case, command, script
from torch import randn

import bf16cli

scan = partial(bf16cli.scan, threads=1)
convert = partial(bf16cli.convert, force=True, threads=1)

PLOT_GELU = """
import matplotlib.pyplot as plt, ml_dtypes, numpy as np
x = np.load("x.npy")
gelu = lambda x: x / 2 * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))
rounded = lambda x: x.astype(ml_dtypes.bfloat16).astype("f4")
plt.plot(x, rounded(gelu(rounded(x))) - gelu(x), ",")
plt.savefig("peer.png")
"""
PLOT_CAST_ERRORS = """
import matplotlib.pyplot as plt, ml_dtypes, safetensors.numpy
from numpy.linalg import norm
tensors = safetensors.numpy.load_file("in.safetensors").values()
plt.plot([norm(x.astype(ml_dtypes.bfloat16) - x) / norm(x) for x in tensors])
plt.savefig("peer.png")
"""
ASSERT_ALLCLOSE = """
import numpy as np
np.testing.assert_allclose(np.load("got.npy"), np.load("x.npy"), rtol=0.01)
"""


def save_checkpoint(tensors):
    save_file({f"layers.{i}.weight": x.clone() for i, x in enumerate(tensors)}, "in.safetensors")


def tiny_tensors(n, stored, dtype):
    save_checkpoint(randn(n, 2, 32).to(stored))
    return (
        partial(scan, "in.safetensors", dtype=dtype),
        lambda: [cast_error(x.float()) for x in load_file("in.safetensors").values()],
    )


def gguf_file(n):
    import gguf

    q8_0, writer = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFWriter("in.gguf", "llama")
    for index, x in enumerate(randn(10, n // 10_240, 1024).numpy()):
        writer.add_tensor(f"w{index}", gguf.quantize(x, q8_0), raw_dtype=q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def peer():
        for tensor in gguf.GGUFReader("in.gguf").tensors:
            cast_error(torch.from_numpy(gguf.dequantize(tensor.data, q8_0)))

    return partial(scan, "in.gguf"), peer


def onnx_file(n):
    import onnx
    from onnx import helper, numpy_helper

    weights = [numpy_helper.from_array(randn(n // 10).numpy(), f"w{i}") for i in range(10)]
    onnx.save(helper.make_model(helper.make_graph([], "graph", [], [], weights)), "in.onnx")

    def peer():
        for tensor in onnx.load("in.onnx").graph.initializer:
            cast_error(torch.tensor(numpy_helper.to_array(tensor)))

    return partial(scan, "in.onnx"), peer


def integer_checkpoint(layout, rows):
    tensors, config, read = layout(rows)
    folder = Path("quantised")
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    ours = partial(bf16cli.cast, f"{folder}/model.safetensors:weight", "f32", threads=1)
    assert np.array_equal(ours(), read(tensors))
    return ours, lambda: read(safetensors.numpy.load_file(folder / "model.safetensors"))


def text(title, size, name, write, read):
    def prepare(n):
        path = Path(name)
        path.write_text(write(randn(n).tolist()))
        return partial(scan, path), lambda: cast_error(torch.tensor(read(path)).float())

    return Case(f"scan text, {title}", size, prepare)


def converted_checkpoint(*shape):
    def peer():
        tensors = load_file("in.safetensors")
        save_file({name: x.bfloat16() for name, x in tensors.items()}, "peer.safetensors")

    save_checkpoint(randn(shape))
    return partial(convert, "in.safetensors", "out.safetensors"), peer


def converted_to_text(n):
    x = randn(n)
    return partial(convert, x, "out.txt"), lambda: np.savetxt("peer.txt", to_bf16(x).numpy())


def plot_of_op(n):
    np.save("x.npy", randn(n).numpy())
    return command("op gelu x.npy --plot out.png --force --threads 1"), script(PLOT_GELU)


def plot_of_scan(n):
    save_checkpoint(randn(n, 8, 32))
    ours = command("scan in.safetensors --plot out.png --force --threads 1")
    return ours, script(PLOT_CAST_ERRORS)


def compared_files(n):
    x = randn(n)
    np.save("x.npy", x.numpy())
    np.save("got.npy", to_bf16(x).numpy())
    return command("compare got.npy x.npy --threads 1"), script(ASSERT_ALLCLOSE)


CASES = [
    Case(
        "scan, n tiny f32 tensors",
        5000,
        partial(tiny_tensors, stored=torch.float32, dtype="bf16"),
    ),
    Case(
        "scan to mxfp4, n tiny bf16 tensors",
        2000,
        partial(tiny_tensors, stored=torch.bfloat16, dtype="mxfp4"),
    ),
    Case("scan GGUF in Q8_0", 3_072_000, gguf_file),
    Case("scan ONNX", 3 * MILLION, onnx_file),
    *(
        Case(f"read {name}, n x 4,096", 2560, partial(integer_checkpoint, layout))
        for name, layout in LAYOUTS.items()
    ),
    text(
        "a column",
        MILLION,
        "in.txt",
        lambda values: "".join(f"{x:.7g}\n" for x in values),
        np.loadtxt,
    ),
    text(
        "CSV of n rows with a label",
        MILLION,
        "in.csv",
        lambda values: "name,p,t\n" + "".join(f"cat,{x:.7g},1\n" for x in values),
        partial(np.loadtxt, delimiter=",", skiprows=1, usecols=(1, 2)),
    ),
    text("a JSON list", 500_000, "in.json", json.dumps, lambda path: json.loads(path.read_text())),
    text(
        "JSON Lines",
        200_000,
        "in.jsonl",
        lambda values: "".join(json.dumps({"p": x}) + "\n" for x in values),
        lambda path: [json.loads(line)["p"] for line in path.read_text().splitlines()],
    ),
    Case("convert, 10 tensors", 10 * MILLION, lambda n: converted_checkpoint(10, n // 10)),
    Case("convert, n tiny tensors", 3000, lambda n: converted_checkpoint(n, 64)),
    Case("convert to text", 300_000, converted_to_text),
    Case("bf16 op gelu --plot", MILLION, plot_of_op),
    Case("bf16 scan --plot, n tensors", 1000, plot_of_scan),
    Case("bf16 compare", 10 * MILLION, compared_files),
]
