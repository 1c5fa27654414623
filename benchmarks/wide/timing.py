"""What a case is, and how the cost of a function or of a process is measured."""

import ctypes
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

# A job is repeated until it has taken this long in all, and its quickest round counts.
ENOUGH_SECONDS = 0.4


@dataclass(frozen=True)
class Target:
    """At most `factor` times the peer's time, plus `seconds`."""

    factor: float
    seconds: float = 0.05

    def seconds_beside(self, peer_seconds):
        return self.factor * peer_seconds + self.seconds


USUAL = Target(5)
EXPLAINS_A_FAILURE = Target(5, 0.5)
ONLY_GROWTH = Target(math.inf)


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    # Makes the inputs of a given size in the current folder, and returns our job and the peer's.
    # A job is a function or a `Process`.
    prepare: Callable
    target: Target = USUAL


@dataclass(frozen=True)
class Process:
    """A run of Python with these arguments."""

    arguments: tuple[str, ...]
    stdin: str = os.devnull


def command(line, stdin=os.devnull):
    return Process(("-m", "bf16cli", *line.split()), stdin)


def script(source, stdin=os.devnull):
    return Process(("-c", source), stdin)


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    # A verdict or an exit status, which shows that the case does what its name says.
    outcome: str
    was_stopped: bool


def cost_of(job, limit, most_rounds=5):
    """The memory is that of the first round, before which freed memory is given back."""
    run = _call if callable(job) else _launch
    ctypes.CDLL(None).malloc_trim(0)
    costs = [run(job, limit)]
    while len(costs) < most_rounds and sum(cost.seconds for cost in costs) < ENOUGH_SECONDS:
        costs.append(run(job, limit))
    return replace(costs[0], seconds=min(cost.seconds for cost in costs))


class _OutOfTime(BaseException):
    pass


@contextmanager
def _stopping_at(process_time):
    def look(*_):
        if time.process_time() > process_time:
            raise _OutOfTime

    # A timer on the CPU's clock would make `process_time` coarse.
    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 1, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _call(function, limit):
    # This starts the peak afresh.
    Path("/proc/self/clear_refs").write_text("5")
    megabytes, started = _peak_megabytes(), time.process_time()
    result, was_stopped = None, False
    try:
        with _stopping_at(started + limit):
            result = function()
    except _OutOfTime:
        was_stopped = True
    seconds = time.process_time() - started
    outcome = str(getattr(result, "verdict", ""))
    return Cost(seconds, _peak_megabytes() - megabytes, outcome, was_stopped)


def _launch(process, limit):
    launcher = Path(__file__).with_name("launcher.py")
    with open(process.stdin) as stdin:
        line = [sys.executable, "-S", launcher, str(limit), *process.arguments]
        seconds, megabytes, status = map(float, subprocess.check_output(line, stdin=stdin).split())
    if status > 1:
        sys.exit(f"python {' '.join(process.arguments)} ended with status {status:.0f}")
    return Cost(seconds, megabytes, "exit 1" if status == 1 else "", was_stopped=status < 0)
