"""The loop over a checkpoint's tensors, and its summary. Plain and quantised ones share both."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

from bf16cli.commands.check.record import VERDICTS, Figures, PassesWith
from bf16cli.commands.check.statistics import FigureStats
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.equality import compare_for_equality
from bf16cli.commands.compare.pairing import Pair, Pairing
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict
from bf16cli.formats.elements import Format
from bf16cli.tensors.tensor import Tensor

# A tensor's row of the report, and its statistics if they count toward the total figures.
MeasuredRow = tuple[TensorVerdict, FigureStats | None]


class CheckpointJudge(ABC):
    """What differs between a plain checkpoint and a quantised one."""

    comparison: Comparison
    pairing: Pairing
    # The format in whose ULP the total figures are given.
    fmt: Format

    @abstractmethod
    def is_measured(self, got: Tensor, reference: Tensor) -> bool:
        """Whether the pair's errors are measured. Otherwise its tensors must be equal."""

    def equality_row(self, got: Tensor, reference: Tensor) -> TensorVerdict:
        return compare_for_equality(got, reference, self.comparison.report_options.tolerance)

    @abstractmethod
    def measured_rows(self, pairs: Sequence[Pair]) -> Iterable[MeasuredRow]:
        """One for each pair, in their order. It is called once, after each `equality_row`."""

    @abstractmethod
    def best_verdict(self) -> str:
        """The checkpoint's verdict if all its rows are exact. A missing tensor makes it worse."""

    @abstractmethod
    def explained(self, record: CheckpointRecord, total: FigureStats) -> CheckpointRecord:
        """The record with its findings, its worst elements and a tolerance that would pass."""


def judge_checkpoint(judge: CheckpointJudge) -> CheckpointRecord:
    pairing, comparison = judge.pairing, judge.comparison
    by_name, measured = dict[str, TensorVerdict](), list[Pair]()
    for got, reference in pairing.pairs:
        if judge.is_measured(got, reference):
            measured.append((got, reference))
            continue
        if refusal := got.refusal or reference.refusal:
            comparison.session.reporter.note(
                f"{got.name} fails, since it cannot be compared: {refusal}"
            )
        by_name[got.name] = judge.equality_row(got, reference)
    total = FigureStats.empty(judge.fmt, comparison.report_options)
    for row, stats in judge.measured_rows(measured):
        by_name[row.name] = row
        if stats:
            total.merge(stats)
    rows = worst_first(by_name[got.name] for got, _ in pairing.pairs)
    record = CheckpointRecord(
        **vars(_total_figures(total, rows)),
        verdict=worst_verdict(rows, judge.best_verdict()),
        failures=sum(row.failures for row in rows),
        passes_with=PassesWith(),
        findings=[],
        dtype=judge.fmt.name,
        count=sum(row.count for row in rows),
        tensors=rows,
        only_in_got=pairing.only_in_got,
        only_in_reference=pairing.only_in_reference,
        shape_mismatches=pairing.shape_mismatches,
    )
    return judge.explained(record, total)


def severity(row: TensorVerdict) -> tuple[int, bool, float]:
    """A sort key. Among failures, those of tensors that had to be equal are the worst."""
    is_unequal = row.verdict == "fail" and row.rel_l2 is None
    return VERDICTS.index(row.verdict), is_unequal, row.rel_l2 or 0


def worst_first(rows: Iterable[TensorVerdict]) -> list[TensorVerdict]:
    return sorted(rows, key=severity, reverse=True)


def worst_verdict(rows: Sequence[TensorVerdict], at_best: str = "exact") -> str:
    return max([at_best, *(row.verdict for row in rows)], key=VERDICTS.index)


def _total_figures(total: FigureStats, rows: Sequence[TensorVerdict]) -> Figures:
    """The counts come from the rows, since `total` leaves out some tensors, such as integers."""
    figures = total.record(lambda at: (at,), "reference")
    failures = sum(row.failures for row in rows)
    return replace(
        figures,
        worst=[],
        mismatches=sum(row.mismatches for row in rows),
        gate=figures.gate and replace(figures.gate, failures=failures, passed=not failures),
    )
