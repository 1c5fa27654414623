"""A plain run loads none of what only scaled formats, lists of formats and plots need."""

import subprocess
import sys

import pytest
from support import COMMAND, EXAMPLES

OPTIONAL = ("tensors.scaling", "_side_by_side", "plot", "compare.screen", "convert.api")


@pytest.mark.parametrize(
    ("command", "of_others"),
    [
        ("encode 3 --table", ("report.records",)),
        ("scan tiny.safetensors", ("check.record", "op.record")),
        ("op gelu gelu_in.npy", ("check.record", "scan.record")),
        ("compare mm_out.npy mm_ref.npy", ("scan.record",)),
    ],
)
def test_a_plain_run_loads_nothing_optional(command, of_others):
    operands = [EXAMPLES / word if "." in word else word for word in command.split()]
    words = [sys.executable, "-X", "importtime", *COMMAND[1:], *operands]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    ours = [line.split()[-1] for line in done.stderr.splitlines() if " bf16cli." in line]
    assert "bf16cli.report.screen" in ours
    assert [name for name in ours if name.endswith((*OPTIONAL, *of_others))] == []
