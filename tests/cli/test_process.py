"""What only a real process shows: imports, pipes, terminals and memory."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import COMMAND, EXAMPLES

from bf16cli import __version__
from bf16cli.cli.app import COMMANDS
from bf16cli.commands.op import run as op

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs pipes, signals and terminals")


def imported_by(*words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *words],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(re.findall(r"\| +(\w+)", done.stderr))


@pytest.mark.parametrize(
    "command",
    ["--help", "op -h", "encode 3.14 --table", "decode 4049", "round 0.1", "limits", "ops gelu"],
)
def test_quick_commands_load_no_array_library(command):
    assert not imported_by(*command.split()) & {"numpy", "ml_dtypes", "scipy"}


def test_a_small_op_loads_no_slow_library():
    loaded = imported_by("op", "bce", EXAMPLES / "preds.npy", EXAMPLES / "targets.npy")
    assert "numpy" in loaded
    assert not loaded & {"ml_dtypes", "scipy", "matplotlib", "torch"}


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_every_help_page_has_examples_and_fits(bf16, name):
    ran = bf16(name, "-h")
    assert (ran.status, "Examples:" in ran.out) == (0, True)
    assert max(map(len, ran.out.splitlines())) <= 80


@pytest.mark.parametrize(
    "command",
    [
        "limits all",
        "ops",
        "encode -1.2345e-30 2 3 4 --dtype f32 --table",
        "decode 8001 FF7F 7FA0 0 --table",
        "round -1.17549435e-39",
        "op bce_with_logits -1.2345e-9,2 0.123 --backward --weight 1.23 --pos-weight 2.12 --grad 3",
        "op gelu_tanh all --backward --steps",
        "op softmax all:-1e30:1e30",
        "check add all:-1:1 1.234e-20 --got all:-1:1",
        "scan all --dtype e4m3 --update 1e-5",
    ],
)
def test_screens_fit_80_columns(bf16, command):
    assert max(map(len, bf16(command).out.splitlines())) <= 80


def test_version(bf16):
    assert bf16("--version").out == f"bf16 {__version__}\n"


def test_a_crash_is_status_2_without_a_traceback(bf16, monkeypatch):
    monkeypatch.delenv("BF16_DEBUG")
    monkeypatch.setattr(op, "_record", None)
    assert bf16.error("op relu 1").startswith("Error: bf16 crashed")


@posix_only
def test_a_closed_pipe_ends_quietly():
    with subprocess.Popen(
        [*COMMAND, "convert", "all", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (-signal.SIGPIPE, b"")


@posix_only
def test_a_slow_producer_is_answered_line_by_line():
    with subprocess.Popen(
        [*COMMAND, "encode"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        for line, answer in ((b"1\n", b"0x3F80\n"), (b"2\n", b"0x4000\n")):
            process.stdin.write(line)
            assert process.stdout.readline() == answer


@posix_only
def test_process_substitution():
    script = '"$@" op add <(echo 1 2) <(echo 3 4) --out -'
    done = subprocess.run(["bash", "-c", script, "-", *COMMAND], capture_output=True, text=True)
    assert done.stdout == "4.0\n6.0\n"


def on_a_terminal(words, **environment):
    leader, follower = os.openpty()
    plain = {key: value for key, value in os.environ.items() if "COLOR" not in key}
    settings = {**plain, "TERM": "xterm", "COLUMNS": "80", **environment}
    subprocess.run([*COMMAND, *words], stdin=follower, stdout=follower, env=settings, check=True)
    os.close(follower)
    with open(leader, "rb", buffering=0) as screen:
        return screen.read(1 << 16).decode().replace("\r\n", "\n")


@posix_only
def test_a_terminal_gets_the_same_text_in_colour(bf16):
    coloured = on_a_terminal(["encode", "3.14"])
    assert "\x1b[31m" in coloured
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured) == bf16("encode 3.14 --table").out
    assert "\x1b[31m" not in on_a_terminal(["encode", "3.14"], NO_COLOR="1")
    assert on_a_terminal(["decode"]).startswith("Usage:")


@pytest.fixture(scope="module")
def hundred_million(tmp_path_factory):
    """A sparse file, so it costs no disk: zeros, and one value at the end."""
    path = tmp_path_factory.mktemp("large") / "x.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (10_000, 10_000))[-1, -1] = 0.5
    return str(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads ru_maxrss as Linux counts it")
@pytest.mark.parametrize("command", ["op bce X X", "op sum X", "compare X X", "scan X"])
def test_memory_stays_bounded(hundred_million, command):
    # A small parent, because a child's peak starts from its parent's.
    watcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    words = [hundred_million if word == "X" else word for word in command.split()]
    done = subprocess.run(
        [sys.executable, "-c", watcher, *COMMAND, *words],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "100,000,000" in done.stdout
    assert int(done.stdout.split()[-1]) < 150_000


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("line", "status", "messages"),
    [
        ("limits >&-", 2, 1),
        ("limits >/dev/full", 2, 1),
        ("limits >&- 2>&-", 2, 0),
        ("limits >/dev/full 2>&1", 2, 0),
        ("scan 1.1 2>&- <&-", 0, 0),
        ("scan missing.npy 2>/dev/full", 2, 0),
    ],
)
def test_a_stream_that_cannot_be_written_ends_plainly(line, status, messages):
    done = subprocess.run(["bash", "-c", f'"$@" {line}', "-", *COMMAND], capture_output=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (status, messages)
