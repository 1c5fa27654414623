"""Which of a scan's tensors are ranked, and by what error. Its screens and its plot share this."""

from bisect import bisect_right
from itertools import accumulate

from bf16cli.commands.scan.record import Effect, ScanRecord, TensorScan
from bf16cli.formats.printing import rough


def error_text(effect: Effect) -> str:
    return "exact" if effect.exact else rough(effect.rel_l2 or 0)


def headline_error(effect: Effect) -> float:
    """That of the update if there is one, and otherwise that of the cast."""
    return (effect.rel_l2 if effect.update_error is None else effect.update_error) or 0


def unflattered_error(effect: Effect) -> float:
    """That of the ordinary values, if outliers hide it."""
    return effect.rel_l2_ordinary or effect.rel_l2 or 0


def _scanned(report: ScanRecord) -> list[TensorScan]:
    return [row for row in report.tensors if not row.skipped and row.count]


def ranked_tensors(report: ScanRecord) -> list[TensorScan]:
    """The tensors that a ranking or a median covers. With an update, those that it changes.

    In a scaled format they are the matrices, since quantisers leave norms and biases as they are.
    """
    rows = _scanned(report)
    updated = [row for row in rows if row.update_error is not None]
    matrices = [row for row in rows if len(row.shape) > 1 or row.overflow]
    return updated or (matrices if report.total.blocks and matrices else rows)


def leaves_out_vectors(report: ScanRecord) -> bool:
    return report.total.update_error is None and len(ranked_tensors(report)) < len(_scanned(report))


def median_error(report: ScanRecord) -> float:
    """Over half of the values lie in tensors that do no worse.

    The total error is a poor guide, as one tensor of huge values can make up nearly all of it.
    """
    rows = sorted(ranked_tensors(report), key=lambda row: row.rel_l2 or 0)
    counts = list(accumulate(row.count for row in rows))
    return rows[bisect_right(counts, counts[-1] / 2)].rel_l2 or 0
