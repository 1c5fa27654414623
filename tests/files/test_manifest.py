"""Files as people save them. data/files/manifest.json gives the right reading of each."""

import json
import shlex

import numpy as np
import pytest
from support import FILES, assert_same, from_bits

from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions

ENTRIES = json.loads((FILES / "manifest.json").read_text())["files"]
CAUSES = {
    "ambiguous_dtype": "@e4m3",
    "ambiguous_bits_or_integers": "bit patterns or integers",
    "no_elements": "no elements",
    "pickled_object": "pickled",
    "complex_dtype": "complex",
    "truncated_file": "truncated",
    "trailing_data": "trailing data",
    "several_tensors": "Name one",
    "several_columns": "Name one",
    "missing_shard": "00002-of-00003.safetensors is missing",
    "git_lfs_pointer": "git lfs pull",
    "non_tensor_pickle": "state_dict()",
    "raw_needs_dtype": ".bin@bf16",
    "size_not_multiple_of_itemsize": "not a multiple of 2",
    "ambiguous_hex_or_decimal": ".txt@bf16",
    "unknown_bits_line_2": "line 2: 'xxxx' has unknown bits",
    "address_gap": "address jumps to @8",
    "mixed_word_widths": "line 2: '0xffffbdcd' is wider",
    "offset_column": "od -An -v",
    "empty_cell_line_3": "line 3, column a: the cell is empty",
    "ambiguous_decimal_comma": "--decimal-comma",
    "elided_values": "left out",
    "null_element": "'null' marks a missing value",
    "targets_outside_0_1": "a target must be in [0, 1]",
    "preds_outside_0_1": "use bce_with_logits",
}
SUFFIXES = {
    "dtype=f8_e4m3fn": "@e4m3",
    "dtype=bf16": "@bf16",
    "dtype=f32": "@f32",
    "dtype=bf16, big-endian": "@bf16be",
    "hex words": "@bf16",
}
# These get their remark from a command, as a finding or by pairing, and not from the reader.
REMARKED_LATER = ("f32_holding_bf16.npy", "preds_column.npy")


def assert_reads(tensor, expected):
    assert list(tensor.shape) == expected["shape"]
    with np.errstate(invalid="ignore"):
        values = tensor.values(0, tensor.count).astype(np.float64)
    bits = [int(word, 16) for word in expected.get("true_bits", ())]
    assert_same(values, from_bits(bits) if bits else np.array(expected["values"], float))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["file"])
def test_entry(bf16, entry):
    path, expect = str(FILES / entry["file"]), entry["expect"]
    if path.endswith((".pt", "pytorch_model.bin")):
        pytest.importorskip("torch")
    hinted = path + SUFFIXES.get(entry.get("hint"), "")
    if expect.startswith("refuse"):
        command = {
            "refuse_as_bce_targets": ["bce 0.5", [path]],
            "refuse_as_bce_preds": ["bce", [path], "1"],
        }
        words = command.get(expect, ["abs", [hinted if expect == "refuse" else path]])
        assert CAUSES[entry["cause"]] in bf16.error("op", *words)
    if expect in ("refuse", "refuse_or_read_tensors_only"):
        return
    if entry["file"] == "f8_scaled.safetensors":
        ran = bf16("convert", [path], "- --dtype f32")
        stored = np.array(entry["tensors"]["w.weight"]["values"], np.float32)
        assert_same(np.array(ran.out.split(), float), stored * np.float32(0.002))
        assert "applied the scales" in ran.err
        return
    decimal_comma = True if entry.get("hint") == "decimal comma" else None
    inputs = Inputs(ReadOptions(decimal_comma=decimal_comma))
    notes = inputs.options.reporter.notes
    if "tensors" in entry:
        whole = {tensor.name: tensor for tensor in inputs.source(path).tensors}
        assert set(whole) == set(entry["tensors"])
        for name, expected in entry["tensors"].items():
            assert_reads(
                inputs.tensor(f"{path}:{name}") if expected["values"] else whole[name], expected
            )
    else:
        assert_reads(inputs.tensor(hinted), entry)
    if expect == "read" or (expect == "read_with_note" and entry["file"] not in REMARKED_LATER):
        assert bool(notes) == (expect == "read_with_note"), notes


def test_the_remarks_that_commands_make(bf16):
    for command in ("op abs", "scan"):
        assert "already exact in bf16" in bf16(command, FILES / "f32_holding_bf16.npy").words
    ran = bf16("op bce --json", FILES / "preds_column.npy", FILES / "targets_bool.npy")
    assert json.loads(ran.out)["reduced"] == {
        "reference": pytest.approx(2.1100464),
        "result": 25.25,
    }
    assert "size 1" in ran.err


def test_header_settles_a_numeric_header(bf16):
    assert bf16.json("scan --header", FILES / "pandas_numeric_header.csv")["total"]["count"] == 4


@pytest.mark.parametrize("name", ["bundle.npz", "mixed.safetensors", "pandas_frame.csv", "sharded"])
def test_a_refusal_shows_an_operand_that_works(bf16, name):
    (operand,) = shlex.split(bf16.error("op abs", FILES / name).partition("as in ")[2])
    assert bf16("op abs", [operand]).status == 0
