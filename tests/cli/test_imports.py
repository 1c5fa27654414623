"""A plain run loads only its own command, and nothing that only some of its options need."""

import subprocess
import sys

import pytest
from support import COMMAND, EXAMPLES, ROOT

# The endings of the modules for scaled formats, lists of formats, plots and the list of findings.
OPTIONAL = ("tensors.scaling", "_side_by_side", ".plot", "commands.findings")


def modules_loaded_by(command):
    operands = [EXAMPLES / word if "." in word else word for word in command.split()]
    words = [sys.executable, "-X", "importtime", *COMMAND[1:], *operands]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    return [line.split()[-1] for line in done.stderr.splitlines() if line.startswith("import time")]


@pytest.mark.parametrize(
    ("command", "needed"),
    [
        ("encode 3 --table", {"scalar"}),
        ("scan tiny.safetensors", {"scan"}),
        ("op gelu gelu_in.npy", {"op"}),
        ("compare mm_out.npy mm_ref.npy", {"compare", "check"}),
    ],
)
def test_a_plain_run_loads_nothing_optional(command, needed):
    ours = [name for name in modules_loaded_by(command) if name.startswith("bf16cli.")]
    assert [name for name in ours if name.endswith(OPTIONAL)] == []
    # The command line declares the options of several commands in one module.
    inner = [name.split(".")[2:] for name in ours if name.startswith("bf16cli.commands.")]
    assert {parts[0] for parts in inner if parts[1:] not in ([], ["options"])} == needed


@pytest.mark.parametrize("command", ["encode 3 --table", "--help"])
def test_the_quick_commands_load_no_numpy(command):
    loaded = modules_loaded_by(command)
    assert "bf16cli" in loaded and "numpy" not in loaded


@pytest.mark.parametrize("ending", OPTIONAL)
def test_the_optional_modules_exist(ending):
    names = (".".join(path.with_suffix("").parts) for path in (ROOT / "bf16cli").rglob("*.py"))
    assert any(name.endswith(ending) for name in names)
