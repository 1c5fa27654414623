"""The rule of `match`. It draws noisy runs only until the answer is certain."""

from collections.abc import Sequence
from dataclasses import field

import torch

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match import thresholds
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.groups import Failure
from bf16cli.commands.match.patterns import excuse_rounded_constants, hidden_pattern
from bf16cli.commands.match.results import Key
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class Decision:
    # The results whose errors are more than f32 arithmetic and one last rounding explain.
    rounded: list[Errors]
    failures: dict[Key, Failure] = field(default_factory=dict)
    # For each constant that the kernel is excused for rounding, what it became and where.
    rounded_constants: list[str] = field(default_factory=list)


def decide(expectation: Expectation, results: Sequence[Errors], is_strict: bool) -> Decision:
    rounded = beyond_f32(expectation, results)
    if not rounded:
        return Decision([])
    failures = _faults(expectation, rounded)
    excused = excuse_rounded_constants(expectation, rounded) if failures else []
    if excused:
        failures = _faults(expectation, rounded)
    if is_strict:
        strict = {each.key: Failure(Reason.STRICT, each.beyond_f32()) for each in rounded}
        failures = strict | failures
    return Decision(rounded, failures, [] if failures else excused)


def _faults(expectation: Expectation, rounded: Sequence[Errors]) -> dict[Key, Failure]:
    if failures := beyond_noise(expectation, rounded):
        return failures
    if result := hidden_pattern(expectation, rounded):
        return {result.key: Failure(Reason.PATTERN, torch.tensor(True))}
    return {}


def beyond_f32(expectation: Expectation, results: Sequence[Errors]) -> list[Errors]:
    """The results that are not the rounding of a value which f32 arithmetic could give."""
    while True:
        results = [result for result in results if result.is_beyond_f32()]
        # A tie among several indexes needs as many runs as a rare jump does.
        has_ties = any(result.key in expectation.indexes for result in results)
        most = thresholds.MAX_LOUD_RUNS if has_ties else thresholds.F32_RUNS
        if not results or expectation.f32_runs >= most:
            return results
        if expectation.f32_runs and all(result.is_far_beyond_f32() for result in results):
            return results
        expectation.add_f32_run()


def beyond_noise(
    expectation: Expectation, results: Sequence[Errors], margin: float = 1
) -> dict[Key, Failure]:
    """The results whose errors are more than `margin` times those of rounding each step."""

    def failing(among: Sequence[Errors]) -> dict[Key, Failure]:
        found = {result.key: result.failure(margin=margin) for result in among}
        return {key: failure for key, failure in found.items() if failure}

    # On many elements, fewer runs calibrate the tests well enough to pass a kernel.
    if expectation.size >= thresholds.LARGE:
        expectation.draw_samples(thresholds.FEWER_RUNS)
        if not failing(results):
            return {}
    expectation.draw_samples(thresholds.RUNS)
    found = failing(results)
    # A choice that seldom flips may take many runs to be seen flipping.
    runs = thresholds.LOUD_RUNS
    while found and expectation.has_jumps and runs <= thresholds.MAX_LOUD_RUNS:
        expectation.draw_loud_runs(runs)
        found, runs = failing([result for result in results if result.key in found]), 2 * runs
    return found
