import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import COMMAND, DTYPES, FILES, assert_same, cast, every_value, normal

from bf16cli.files import safetensors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "output", ["a.npy", "a.npy@{}", "a.safetensors", "a.bin", "a.bin@{}be", "a.hex", "A.TXT"]
)
def test_every_output_reads_back(bf16, dtype, output):
    output = output.format(dtype)
    assert bf16("convert all", output, "--dtype", dtype).status == 0
    operand = f"{output}@{dtype}" if output == "a.bin" else output
    assert bf16("convert", operand, "back.npy --rounding up --dtype", dtype).status == 0
    assert_same(np.load("back.npy"), every_value(dtype))


def test_what_each_output_holds(bf16):
    x = np.array([[3.14], [-0.1]], np.float32)
    for output in ("a.npy", "b.npy@bf16", "a.bin", "a.hex"):
        assert bf16("convert", x, output).status == 0
    assert (np.load("a.npy").dtype, np.load("a.npy").tolist()) == (np.float32, cast(x).tolist())
    assert (np.load("b.npy").dtype, np.load("b.npy").tolist()) == (np.uint16, [[0x4049], [0xBDCD]])
    assert Path("a.bin").read_bytes() == bytes.fromhex("4940cdbd")
    assert Path("a.hex").read_text() == "4049\nBDCD\n"
    ran = bf16("convert", x, "-")
    assert (ran.out, ran.err.split()[:2]) == ("3.140625\n-0.10009765625\n", ["wrote", "stdout"])


def test_a_checkpoint_keeps_its_integers_and_metadata(bf16):
    tensors = {
        "w": normal((3, 5)),
        "flag": np.array([True]),
        "ids": np.array([2**60 + 1]),
        "none": normal((0, 2)),
    }
    save_file(tensors, "in.safetensors", {"format": "pt"})
    assert bf16("convert in.safetensors out.safetensors").status == 0
    written = load_file("out.safetensors")
    for name, values in tensors.items():
        expected = values.astype(DTYPES["bf16"]) if values.dtype == np.float32 else values
        assert (written[name].dtype, written[name].shape) == (expected.dtype, expected.shape)
        assert written[name].tobytes() == expected.tobytes()
    with safe_open("out.safetensors", "np") as checkpoint:
        assert checkpoint.metadata() == {"format": "pt"}
    assert "Name one" in bf16.error("convert in.safetensors out.npy")


def test_shards_become_one_file(bf16):
    assert bf16("convert", FILES / "sharded", "out.safetensors").status == 0
    assert bf16.json("compare out.safetensors", FILES / "sharded")["verdict"] == "exact"


def test_overflow(bf16):
    assert "--overflow saturate" in bf16.error("convert 1,-1e5,inf - --dtype f16")
    assert bf16("convert 1,-1e5,inf - --dtype f16 --overflow allow").out.split() == [
        "1.0",
        "-inf",
        "inf",
    ]
    assert bf16("convert 1,-1e5,inf - --dtype f16 --overflow saturate").out.split() == [
        "1.0",
        "-65504.0",
        "65504.0",
    ]
    assert bf16("convert 500 - --dtype e4m3 --overflow saturate").out == "448.0\n"
    assert "overflow" in bf16.error("convert 1e999 -")
    assert os.listdir() == []


def test_stochastic_rounding_matches_encode(bf16):
    values = ["1.001"] * 50
    words = bf16("encode --rounding stochastic --seed 4", values).out
    bf16("convert", ",".join(values), "a.hex --rounding stochastic --seed 4")
    assert Path("a.hex").read_text() == words.replace("0x", "")


def test_nothing_is_overwritten_unasked_and_an_input_never(bf16):
    np.save("in.npy", normal(3))
    os.symlink("in.npy", "soft.npy")
    os.link("in.npy", "hard.npy")
    for output in ("in.npy", "./in.npy@bf16", "soft.npy", "hard.npy"):
        for command in ("convert in.npy", "op relu in.npy --out"):
            assert "also an input" in bf16.error(command, output, "--force")
    Path("out.txt").write_text("precious")
    assert "--force" in bf16.error("convert in.npy out.txt")
    assert Path("out.txt").read_text() == "precious"
    assert_same(np.load("in.npy"), normal(3))
    assert "no folder" in bf16.error("convert in.npy nowhere/out.npy")
    assert "must end in" in bf16.error("convert in.npy out.dat")


def test_a_full_disk_leaves_the_destination_as_it_was(bf16, monkeypatch):
    def fill(file, *rest):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors, "write", fill)
    Path("out.safetensors").write_text("precious")
    assert "No space left" in bf16.error("convert 1,2 out.safetensors --force")
    assert (os.listdir(), Path("out.safetensors").read_text()) == (["out.safetensors"], "precious")


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_write_leaves_no_trace(bf16, interruption):
    np.save("in.npy", normal(8_000_000))
    Path("out.txt").write_text("precious")
    with subprocess.Popen(
        [*COMMAND, "convert", "in.npy", "out.txt", "--force"],
        stderr=subprocess.PIPE,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(os.listdir()) == 2 and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(interruption)
        assert process.wait() == 128 + interruption
        assert b"Traceback" not in process.stderr.read()
    assert (sorted(os.listdir()), Path("out.txt").read_text()) == (
        ["in.npy", "out.txt"],
        "precious",
    )
