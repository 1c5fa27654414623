"""What `match` returns."""

from dataclasses import field

from bf16cli.commands.check.record import CheckRecord, Reason
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Unlisted
from bf16cli.report.ids import Id
from bf16cli.report.records import ElementError, Finding, Where


@fast_dataclass
class LineCause:
    id: Id
    # The line of the reference that the kernel does otherwise. None if no one line is sure.
    file: str | None
    line: int | None
    message: str
    text: Unlisted[str | None] = None


@fast_dataclass(kw_only=True)
class OutputRecord:
    """The verdict on one output, one gradient, or one tensor that was changed in place."""

    name: str
    verdict: str
    reason: Reason | None = None
    where: Where | None = None
    # Why it fails, in a sentence.
    message: str | None = None
    # None if the kernel did not give it.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    # The elements that are not the nearest value, and those that fail.
    mismatches: int = 0
    failures: int = 0
    # The relative L2 error, and that of a kernel that rounds each step, if that was measured.
    rel_l2: float | None = None
    noise: float | None = None
    worst: list[ElementError] = field(default_factory=list)
    # All that `check` says of it, if it has floating-point values.
    judgement: Unlisted[CheckRecord | None] = None


@fast_dataclass
class Sweep:
    tried: int
    # The variations that were left out, each with the reason.
    skipped: list[str]


@fast_dataclass(kw_only=True)
class MatchRecord:
    verdict: str
    outputs: list[OutputRecord]
    cause: LineCause | None = None
    # With `sweep`, how to make the smallest inputs that fail.
    variation: str | None = None
    sweep: Sweep | None = None
    findings: list[Finding]
    # The names of the kernel and of the reference.
    kernel: str
    reference: str
