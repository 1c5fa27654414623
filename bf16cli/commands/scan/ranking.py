"""Ranks the tensors of a scan. The record, the screens and the plot take their order from here."""

from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

from bf16cli.commands.scan import thresholds
from bf16cli.commands.scan.record import Effect, ScanRecord, TensorScan


def severity(row: TensorScan) -> tuple[bool, int, float, bool, float]:
    """The sort key of the record's tensors.

    Clipping and underflow count only without scales, since a scaled format has both by design.
    """
    has_no_scales = row.blocks is None
    out_of_range = row.overflow + row.clipped * has_no_scales + row.nan + row.inf
    loses_many = has_no_scales and row.cause == "underflow"
    return not row.skipped, out_of_range, row.update_error or 0, loses_many, row.rel_l2 or 0


def headline_error(effect: Effect) -> float:
    """The error of the update if there is one, and otherwise that of the cast."""
    return (effect.rel_l2 if effect.update_error is None else effect.update_error) or 0


def error_without_outliers(effect: Effect) -> float:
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
    """The error of the median tensor: over half of the values lie in tensors that do no worse.

    The total error is a poor guide, as one tensor of huge values can make up nearly all of it.
    """
    rows = sorted(ranked_tensors(report), key=lambda row: row.rel_l2 or 0)
    counts = list(accumulate(row.count for row in rows))
    return rows[bisect_right(counts, counts[-1] / 2)].rel_l2 or 0


def far_above_median(report: ScanRecord) -> TensorScan | None:
    """The worst tensor, if the median would mislead about it."""
    worst = max(ranked_tensors(report), key=error_without_outliers)
    limit = max(thresholds.FAR_ABOVE_MEDIAN * median_error(report), thresholds.MIN_NOTABLE_ERROR)
    return worst if error_without_outliers(worst) > limit else None


def worst_first(report: ScanRecord) -> list[TensorScan]:
    """The scanned tensors, in the order of the table of one format."""
    scanned = [row for row in report.tensors if not row.skipped]
    if report.total.blocks:
        # A cause ranks above the error, since an outlier dominates the norm and so hides its harm.
        ranked = {row.name for row in ranked_tensors(report)}
        scanned.sort(key=lambda row: (row.name not in ranked, not row.cause))
    return sorted(scanned, key=lambda row: row.update_error is None)


def worst_in_any_format(reports: Mapping[str, ScanRecord]) -> list[tuple[TensorScan, str]]:
    """Each tensor once, with the name of the format in which it ranks worst.

    Those with a cause come first. Then come each format's worst, its second worst, and so on.
    """
    entries = []
    for name, report in reports.items():
        rows = sorted(ranked_tensors(report), key=lambda row: (not row.cause, -headline_error(row)))
        for place, row in enumerate(rows):
            entries.append(((not row.cause, place, -headline_error(row)), row, name))
    by_tensor: dict[str, tuple[TensorScan, str]] = {}
    for _, row, name in sorted(entries, key=lambda entry: entry[0]):
        by_tensor.setdefault(row.name, (row, name))
    return list(by_tensor.values())
