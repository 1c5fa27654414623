"""The thresholds that decide an answer of `diff`."""

from functools import partial

import numpy as np
import pytest
from threshold_cases import on_either_side, threshold_tests

torch = pytest.importorskip("torch")
from corpus.ports.family import Step, drawn, loaded  # noqa: E402
from torch import nn  # noqa: E402

import bf16cli  # noqa: E402
from bf16cli.commands.diff import thresholds  # noqa: E402
from bf16cli.commands.diff.record import Sides  # noqa: E402
from bf16cli.commands.diff.recording.in_process import record_call  # noqa: E402
from bf16cli.commands.diff.recording.memory import MemoryGuard, TooLargeError  # noqa: E402
from bf16cli.commands.diff.run import run_diff  # noqa: E402
from bf16cli.commands.trace.measurement import memory  # noqa: E402
from bf16cli.reporter import Reporter  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
X = drawn("x", 16, 64).bfloat16()


def noisy(offset):
    """The identity, with an error that grows with the offset."""
    return lambda x: (x + offset) - offset


def verdict_on_factor(offset, change):
    return bf16cli.diff(noisy(offset), lambda x: noisy(offset)(x) * (1 + change), X).verdict


def verdict_on_noise(offset, rows=16):
    return bf16cli.diff(noisy(16), noisy(offset), X[:rows]).verdict


def verdict_on_a_lucky_reference(count):
    """The values that it returns happen to be whole numbers, which the offset leaves exact."""
    a, b = (lambda x: noisy(64)(x)[0].tanh()), (lambda x: noisy(16)(x[0].tanh()))
    return bf16cli.diff(
        a, b, torch.cat([torch.ones(1, 64).bfloat16(), X])[:, :count].clone()
    ).verdict


def verdict_on_unused_rows(changed):
    a, b = (loaded(nn.Embedding(100, 8), "words") for _ in "ab")
    b.weight.data[-changed:] += 1
    return bf16cli.diff(a, b, torch.arange(8)).verdict


def has_a_last_agreeing(width):
    a, b = (nn.Sequential(Step(torch.tanh), Step(last)) for last in (torch.sin, torch.cos))
    return bf16cli.diff(a, b, X[0, :width].clone()).last_agreeing.b is not None


class Fading(nn.Module):
    """It has two bugs. After some steps, the first changes the values by only `left`."""

    def __init__(self, change, steps, left):
        super().__init__()
        self.first, self.second = Step(lambda x: x * (1 + change)), Step(lambda x: x * change)
        self.steps, self.left = steps, left

    def forward(self, x):
        y = self.first(x)
        for _ in range(self.steps):
            y = -y
        return self.second(x.float() + y.float() * (100 * self.left))


def first_when_a_bug_fades(steps, left):
    a, b = (Fading(change, steps, left) for change in (0.01, 0.02))
    return bf16cli.diff(a, b, X).first_differing.b.module


def is_in_the_plot(change):
    sides = (lambda x: x * 4), (lambda x: x * (4 * np.exp(change)))
    record = Sides(*(partial(record_call, f, (X,), {}, reporter=Reporter()) for f in sides))
    return bool(run_diff(record, Reporter(), has_plot=True).along)


def verdict_beside(outliers, change=1.5e-5):
    """Other values lie between 1 and 2, and are off by `change`."""
    large = torch.tensor(outliers).expand(16, -1)
    sides = (lambda x, f=f: torch.cat([x.float() * f, large], 1) for f in (1, 1 + change))
    return bf16cli.diff(*sides, X.abs().clamp(max=0.9) + 1).verdict


def fits_in(megabytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda device: megabytes * 1e6)
        try:
            MemoryGuard().before_recording([torch.empty(250_000, dtype=torch.bool)], 0)
        except TooLargeError:
            return False
    return True


def factor_case(name, offset, changes, moved):
    expected = dict(zip(changes, ("rounding", "differs"), strict=True))
    return on_either_side(name, partial(verdict_on_factor, offset), expected, moved)


CASES = [
    on_either_side(
        "CLIFF", lambda size: verdict_beside([size]), {31.0: "rounding", 32.0: "differs"}, (3, 5)
    ),
    on_either_side(
        "OUTLIER",
        lambda top: verdict_beside([16.0, 256.0, top], 5e-4),
        {2000.0: "rounding", 2100.0: "differs"},
        (512, 2048),
    ),
    on_either_side(
        "FEW_ROWS", partial(verdict_on_noise, 64), {7: "rounding", 8: "less-precise"}, (7, 9)
    ),
    on_either_side(
        "ROW_BY_CHANCE",
        partial(verdict_on_noise, rows=4),
        {64: "rounding", 128: "less-precise"},
        (1.2, 3),
    ),
    factor_case("SHARE_OF_NOISE", 16, (8e-5, 1.5e-4), (1 / 512, 1 / 128)),
    factor_case("MIN_TOLERANCE", 0, (9e-6, 1.2e-5), (5e-6, 2e-5)),
    factor_case("MAX_TOLERANCE", 4096, (1.5e-3, 2.5e-3), (1e-3, 3e-3)),
    on_either_side(
        "TIMES_THE_NOISE", verdict_on_noise, {32: "rounding", 64: "less-precise"}, (1.5, 5)
    ),
    on_either_side(
        "FEW_VALUES", verdict_on_a_lucky_reference, {31: "rounding", 32: "less-precise"}, (31, 33)
    ),
    on_either_side(
        "MIN_EQUAL_ROWS", verdict_on_unused_rows, {8: "differs", 12: "rounding"}, (0.85, 0.95)
    ),
    on_either_side("MIN_WIDTH", has_a_last_agreeing, {3: False, 4: True}, (3, 5)),
    on_either_side(
        "TIGHT_SHARE",
        partial(first_when_a_bug_fades, 70),
        {2e-7: "second", 1.2e-6: "first"},
        (1 / 128, 1 / 2),
    ),
    on_either_side(
        "LOOSE_REACH",
        partial(first_when_a_bug_fades, left=3e-6),
        {50: "second", 70: "first"},
        (40, 90),
    ),
    on_either_side(
        "MAX_GAP_OF_COUNTERPARTS", is_in_the_plot, {0.3: True, 0.4: False}, (0.25, 0.45)
    ),
    on_either_side("COPIES_OF_A_RESULT", fits_in, {5.5: False, 6.5: True}, (5, 7)),
]
test_thresholds, test_every_threshold_has_a_case = threshold_tests(thresholds, CASES)
