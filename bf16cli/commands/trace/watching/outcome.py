"""What a watcher is asked for and what it finds, and the record that is made of that.

The command's process reads these too, so they load no PyTorch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace

from bf16cli.commands.trace.options import WatchSettings
from bf16cli.commands.trace.record import Remedy, TraceRecord
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.options.parse import ErrorLimits
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter
from bf16cli.text import counted, listed

# A finding lists this many numbers of calls, which fit on its first line.
_LISTED_CALLS = 5


@fast_dataclass
class WatchRequest:
    call: int | None = None
    dtype: str | None = None
    metric: str | None = None
    max_error: ErrorLimits | None = None

    @classmethod
    def of(cls, settings: WatchSettings) -> "WatchRequest":
        return cls(settings.call, settings.narrow_name, settings.metric, settings.max_error)


@fast_dataclass
class RerunRequest:
    """Without a remedy, the script is run in f32."""

    remedy: Remedy | None
    # The script's narrow format, the class of the model to which the remedy's modules belong, and
    # the seed with which PyTorch began.
    dtype: str
    model: str
    seed: int
    # For a script that updates its weights without an optimizer.
    passes_in_step: int | None


@fast_dataclass
class Losses:
    """Each is the sum over the backward passes of one step. None if there was no step."""

    first: float | None = None
    last: float | None = None


@fast_dataclass
class Outcome:
    """A script's is saved again and again, as it may crash."""

    # None until something has been measured.
    record: TraceRecord | None = None
    calls: int = 0
    # The numbers of the calls that could not be examined, under the lines that say why.
    refusals: Mapping[tuple[str, ...], Sequence[int]] = field(default_factory=dict)
    # The ways in which the script ran unseen.
    missed: Sequence[str] = ()
    losses: Losses = field(default_factory=Losses)
    seed: int = 0
    passes_in_step: int | None = None


def not_examined(outcome: Outcome, early_end: str | None) -> Iterator[Finding]:
    """What should have been examined and was not. The calls outside the spread are no such."""
    for lines, numbers in outcome.refusals.items():
        which = listed([f"{number:,}" for number in numbers], _LISTED_CALLS)
        lead = f"Call {which} was" if len(numbers) == 1 else f"Calls {which} were"
        yield Finding(Id.NOT_EXAMINED, len(numbers), f"{lead} not examined. {' '.join(lines)}")
    for message in outcome.missed:
        yield Finding(Id.NOT_EXAMINED, 1, message)
    if early_end:
        yield Finding(Id.NOT_EXAMINED, 1, f"{early_end}, so it may not have made all of its calls.")


def _refusal(
    subject: str, outcome: Outcome, early_end: str | None, picked: int | None
) -> InputError:
    """The error that says why nothing was measured."""
    if outcome.refusals:
        return InputError(*next(iter(outcome.refusals)))
    if early_end:
        return InputError(f"{early_end} before model call {picked or 1} was traced.")
    if picked and 0 < outcome.calls < picked:
        calls = counted(outcome.calls, "model call")
        return InputError(f"{subject} made {calls}, so there is none for `call={picked}`.")
    if outcome.calls:
        return InputError(
            "The model returns no floating-point tensor: there is nothing to measure."
        )
    if outcome.missed:
        return InputError(outcome.missed[0])
    return InputError(
        f"{subject} called no PyTorch model. It must call a torch.nn.Module: model(x)."
    )


def record_of(
    subject: str, outcome: Outcome, early_end: str | None, picked: int | None, reporter: Reporter
) -> TraceRecord:
    """`subject` names what was run, and `early_end` says how it ended if that was with an error."""
    if (record := outcome.record) is None:
        raise _refusal(subject, outcome, early_end, picked)
    if picked is None:
        return replace(record, findings=[*record.findings, *not_examined(outcome, early_end)])
    for message in outcome.missed:
        reporter.note(message)
    if early_end:
        reporter.note(f"{early_end} after the traced call.")
    return replace(record, is_picked=True)
