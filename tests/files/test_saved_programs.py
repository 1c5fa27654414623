"""A saved program is refused by its kind, before PyTorch is asked to load it."""

import pickle
import zipfile
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("members", "kind"),
    [
        (["m/data.pkl", "m/constants.pkl", "m/code/__torch__.py"], "TorchScript"),
        (["m/archive_format", "m/models/model.json"], "torch.export"),
        (["serialized_exported_program.json"], "torch.export"),
    ],
)
def test_an_archive_of_a_program_is_named(bf16, members, kind):
    with zipfile.ZipFile("model.pt", "w") as archive:
        for member in members:
            archive.writestr(member, "x")
    assert kind in bf16.error("scan model.pt")


def test_a_pickle_is_named_whatever_its_suffix(bf16):
    Path("model.bin").write_bytes(pickle.dumps({"w": [0.5]}, 4))
    assert "pickle" in bf16.error("scan model.bin")
