"""The errors of a quantised run against the model as it is, and their sum over several calls."""

import math
from dataclasses import dataclass, field

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.findings import LeftOut
from bf16cli.commands.trace.measurement.outputs import (
    MeasuredOutput,
    has_new_not_finite,
    is_logits,
    measure_outputs,
    mismatches,
)
from bf16cli.commands.trace.measurement.padding import Padding
from bf16cli.commands.trace.record import NamedError
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass


def main_output(reference: NamedOutputs) -> str:
    """The logits, or else the first output of many values. It is the same for every format."""
    floats = reference.floats
    if not floats:
        # This raises, and says what to trace instead.
        measure_outputs(floats, floats, None)
    large = (name for name in floats if floats[name].numel() >= thresholds.FEW_VALUES)
    name = next(filter(is_logits, floats), None) or next(large, None) or next(iter(floats))
    if not floats[name].isfinite().any():
        raise InputError(f"The model's {name} is all NaN or inf before anything is quantised.")
    return name


@fast_dataclass
class RunErrors:
    target: MeasuredOutput
    # The main output's comes first.
    outputs: list[NamedError]
    flips: int | None
    has_new_not_finite: bool
    padding: LeftOut

    @property
    def value(self) -> float:
        return self.outputs[0].value


def errors_of(
    got: NamedOutputs, reference: NamedOutputs, name: str, metric: str | None, padding: Padding
) -> RunErrors:
    values, wanted = got.floats.get(name), reference.floats[name]
    if values is None or values.shape != wanted.shape:
        raise InputError(
            f"The model's {name} has another shape once it is quantised, so the two cannot be"
            " compared. Trace the part of the model before the step that selects elements."
        )
    target, errors, _ = measure_outputs({name: values}, {name: wanted}, metric, padding)
    # A Python float is more likely a timing than a result.
    others = dict.fromkeys([*got.floats, *reference.floats])
    for other in (n for n in others if n != name and n not in reference.python_floats):
        mine, theirs = got.floats.get(other), reference.floats.get(other)
        if mine is None or theirs is None or mine.shape != theirs.shape:
            errors.append(NamedError(other, "l2", math.inf))
        else:
            own_metric = metric if metric == "l2" else None
            errors += measure_outputs({other: mine}, {other: theirs}, own_metric, padding)[1]
    has_nan = has_new_not_finite(got.floats, reference.floats, errors)
    flips = None
    if wanted.dim() and wanted.shape[-1] > 1:
        flips = int(target.counted(values.argmax(-1) != wanted.argmax(-1)).sum())
    errors += mismatches(got.discrete, reference.discrete)
    return RunErrors(target, errors, flips, has_nan, padding.left_out(name, wanted))


@dataclass
class Pool:
    """The error over the rows of several calls."""

    metric: str
    calls: int = 0
    rows: int = 0
    flips: int | None = None
    # Of each row's KL, or of its squared error.
    total: float = 0.0
    padding: LeftOut = field(default_factory=LeftOut)

    def add(self, errors: RunErrors, rows: int) -> None:
        self.calls, self.rows = self.calls + 1, self.rows + rows
        self.total += rows * (errors.value if self.metric == "kl" else errors.value * errors.value)
        self.padding = self.padding.plus(errors.padding)
        if errors.flips is not None:
            self.flips = (self.flips or 0) + errors.flips

    @property
    def error(self) -> float:
        mean = self.total / self.rows
        return mean if self.metric == "kl" else math.sqrt(mean)
