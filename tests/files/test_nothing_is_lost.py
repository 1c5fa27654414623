import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from support import COMMAND, normal

from bf16cli.files import npy


@pytest.mark.parametrize(
    ("words", "saturated"),
    [
        ("-inf,1 - --dtype e4m3", "-448.0"),
        ("3e5,1 - --dtype f16 --rounding truncate", "65504.0"),
        ("-3e5,1 - --dtype f16 --rounding up", "-65504.0"),
        ("1e39,1 - --rounding down", "3.3895313892515354759047080037148786688e+38"),
    ],
)
def test_what_would_be_clipped_or_nan_is_refused_or_counted(bf16, words, saturated):
    assert "Nothing was written" in bf16.error("convert", words)
    ran = bf16("convert", words, "--overflow saturate")
    assert (ran.out.split()[0], "1 is clipped" in ran.err) == (saturated, True)
    assert "None overflows" not in bf16("convert", words, "--overflow allow").err


def test_a_value_that_merely_rounds_to_the_largest_is_not_clipped(bf16):
    assert bf16("convert 65535 - --dtype f16 --rounding truncate").out == "65504.0\n"


def test_a_training_checkpoint_keeps_its_counters_and_settings(bf16, torch):
    state = {"step": torch.tensor(12345.0), "exp_avg": torch.tensor([0.1, 0.2])}
    torch.save({"epoch": 7, "state": state, "groups": [{"betas": (0.9, 0.999)}]}, "train.pt")
    assert "state.step (f32)" in bf16("convert train.pt out.safetensors").words
    with safe_open("out.safetensors", "pt") as written:
        assert written.get_tensor("state.step").item() == 12345
        assert written.get_tensor("state.exp_avg").dtype == torch.bfloat16
        assert written.metadata() == {
            "format": "pt",
            "epoch": "7",
            "groups.0.betas": "[0.9, 0.999]",
        }
    torch.save({"epoch": 7, "w": torch.ones(2)}, "one.pt")
    assert "epoch" in bf16.json("convert one.pt out.npy")["left_out"]


@pytest.mark.parametrize("change", ["rename", "rewrite"])
def test_an_input_that_changes_meanwhile_is_an_error(bf16, monkeypatch, change):
    np.save("in.npy", normal(9))
    write = npy.write

    def change_then_write(*args):
        np.save("in.npy" if change == "rewrite" else "new.npy", normal(9, 1))
        os.utime("in.npy", ns=(1, 1)) if change == "rewrite" else os.replace("new.npy", "in.npy")
        write(*args)

    monkeypatch.setattr(npy, "write", change_then_write)
    assert "changed while" in bf16.error("convert in.npy out.npy")
    assert os.listdir() == ["in.npy"]


def test_an_output_that_appears_meanwhile_is_kept(bf16, monkeypatch):
    monkeypatch.setattr(npy, "write", lambda *args: Path("out.npy").write_text("precious"))
    assert "--force" in bf16.error("convert 1,2 out.npy")
    assert (os.listdir(), Path("out.npy").read_text()) == (["out.npy"], "precious")


def test_a_dangling_link_is_not_replaced_unasked(bf16):
    os.symlink("nowhere", "out.npy")
    assert "--force" in bf16.error("convert 1,2 out.npy")


def test_one_unreadable_tensor_leaves_the_others_readable(bf16):
    header = {
        "w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "odd": {"dtype": "F3", "shape": [8], "data_offsets": [4, 7]},
    }
    text = json.dumps(header).encode()
    data = np.float32(2).tobytes() + bytes(3)
    Path("m.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    np.savez("m.npz", w=[2.0], odd=["text"])
    for name in ("m.safetensors", "m.npz"):
        assert bf16("convert", f"{name}:w -").out == "2.0\n"
        assert "Skipped: odd" in bf16("scan", name).words
        assert f"{name}:odd" in bf16.error("convert", name, "out.safetensors")
        assert bf16("compare", name, name).status == 1


def test_pytorch_refusals_name_the_true_cause(bf16, torch):
    torch.save({"w": torch.ones(2), "s": torch.eye(2).to_sparse()}, "sparse.pt")
    assert bf16("convert sparse.pt:w -").out == "1.0\n1.0\n"
    assert "is sparse" in bf16.error("convert sparse.pt:s -")
    torch.save({"w": torch.ones(2)}, "new.pt", pickle_protocol=4)
    assert "pickle protocol" in bf16.error("scan new.pt")


def test_a_file_of_another_kind_is_not_taken_for_a_dump(bf16):
    Path("model.tflite").write_bytes(bytes(range(64)))
    for operand in ("model.tflite", "model.tflite@bf16"):
        assert "@bf16" not in bf16.error("scan", operand)


def test_a_screen_keeps_its_meaning_without_unicode():
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*COMMAND, "op", "exp", "all:0:1"], capture_output=True, env=environment)
    assert b"<0.5" in done.stdout
    assert b"?" not in done.stdout
