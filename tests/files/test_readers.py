"""A file is matched to its reader, and loads no other."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ROOT, normal

import bf16cli
from bf16cli.files.readers import READERS

SCAN = "import sys, bf16cli; bf16cli.scan(sys.argv[1]); print(*sys.modules)"


@pytest.mark.parametrize("name", ["x.npy", "model.safetensors"])
def test_a_plain_file_loads_only_its_own_reader(tmp_path, name):
    np.save(tmp_path / "x.npy", normal(4))
    save_file({"l.weight": normal(4), "steps": np.arange(4)}, tmp_path / "model.safetensors")
    command = [sys.executable, "-c", SCAN, tmp_path / name]
    loaded = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    lazy = {reader.module for reader in READERS} | {"quantised", "sharded", "text"}
    found = {module for module in lazy if f"bf16cli.files.{module}" in loaded.split()}
    assert found == {Path(name).suffix[1:]}


def test_a_header_length_that_spells_the_signature_of_gzip(bf16):
    length = int.from_bytes(b"\x1f\x8b\x08", "little")
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}})
    data = length.to_bytes(8, "little") + header.ljust(length).encode() + np.float32(2).tobytes()
    Path("x.safetensors").write_bytes(data)
    assert bf16cli.cast("x.safetensors").tolist() == [2]


def test_content_counts_before_a_name(bf16):
    Path("m.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in bf16.error("scan m.onnx")
