"""A plain run loads none of what only scaled formats, lists of formats and plots need."""

import subprocess
import sys

import pytest
from support import COMMAND, EXAMPLES

OPTIONAL = ("tensors.scaling", "_side_by_side", "plot", "render.checkpoints", "convert")


@pytest.mark.parametrize(
    ("command", "of_others"),
    [
        ("encode 3 --table", ("records.common",)),
        ("scan tiny.safetensors", ("records.verdict", "records.op")),
        ("op gelu gelu_in.npy", ("records.verdict", "records.scan")),
        ("compare mm_out.npy mm_ref.npy", ("records.scan",)),
    ],
)
def test_a_plain_run_loads_nothing_optional(command, of_others):
    operands = [EXAMPLES / word if "." in word else word for word in command.split()]
    words = [sys.executable, "-X", "importtime", *COMMAND[1:], *operands]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    ours = [line.split()[-1] for line in done.stderr.splitlines() if " bf16cli." in line]
    assert "bf16cli.render.screen" in ours
    assert [name for name in ours if name.endswith((*OPTIONAL, *of_others))] == []
