"""Two dumps of a model's layers beside a baseline: their order, and where the error takes off."""

import re
from dataclasses import replace
from itertools import pairwise

from bf16cli.commands.check import thresholds as check_thresholds
from bf16cli.commands.compare.comparison import Comparison
from bf16cli.commands.compare.record import CheckpointRecord, TensorVerdict


def _with_numbers_by_value(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)([0-9]{0,18})", name)]


def _saved_order(comparison: Comparison, names: set[str]) -> list[str]:
    """The order of the first input that has one. Safetensors sorts by type and then by name."""
    for source in filter(None, (comparison.got, comparison.reference, comparison.baseline)):
        tensors = [tensor for tensor in source.tensors if tensor.name in names]
        is_sorted = all(
            a.name < b.name for a, b in pairwise(tensors) if a.element.name == b.element.name
        )
        if len(tensors) == len(names) and not is_sorted:
            return [tensor.name for tensor in tensors]
    order = sorted(names, key=_with_numbers_by_value)
    if len({re.match(r"\D*", name)[0] for name in names}) > 1:  # type: ignore[index]
        comparison.session.reporter.note(
            "the tensors are stored by name, as safetensors does, so the order of the layers is a"
            " guess. To fix it, start each name with a number, as in 007.attention."
        )
    return order


def _outgrows(row: TensorVerdict) -> bool:
    if row.verdict != "fail" or row.baseline is None or row.rel_l2 is None:
        return False
    return row.rel_l2 > check_thresholds.MAX_BASELINE_RATIO * row.baseline.rel_l2


def in_saved_order(record: CheckpointRecord, comparison: Comparison) -> CheckpointRecord:
    """An error is passed on to every later layer, so the first is of more use than the worst."""
    by_name = {row.name: row for row in record.tensors}
    rows = [by_name[name] for name in _saved_order(comparison, set(by_name))]
    first = next((row.name for row in rows if _outgrows(row)), None)
    return replace(record, tensors=rows, first_outgrowing=first)
