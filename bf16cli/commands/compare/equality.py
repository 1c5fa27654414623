"""Compares tensors that have no format to round to, such as integers and f64."""

import math
from dataclasses import replace

import numpy as np

from bf16cli.commands.compare.record import TensorVerdict
from bf16cli.formats.elements import F32
from bf16cli.formats.encoding import same_values
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.sums import how_many, norm
from bf16cli.stats.tolerance import Tolerance
from bf16cli.tensors.tensor import Tensor


def compare_for_equality(
    got: Tensor, reference: Tensor, tolerance: Tolerance | None
) -> TensorVerdict:
    """Integers must be equal. So must floats that have no format, unless a tolerance is given."""
    mismatches = failures = 0
    error = size = 0.0
    is_opaque = got.element.is_opaque or reference.element.is_opaque
    for span in got.spans():
        if got.refusal or reference.refusal or (is_opaque and got.element != reference.element):
            differs = np.ones(span[1] - span[0], bool)
        elif got.element == reference.element and not got.element.is_float:
            differs = got.read(*span) != reference.read(*span)
        else:
            differs = ~same_values(got.values(*span), reference.values(*span))
        mismatches += how_many(differs)
        if got.element.is_float and not is_opaque:
            theirs = reference.values(*span).astype(np.float64, copy=False)
            d = Deviation(got.values(*span), theirs, theirs, F32)
            error = math.inf if d.unbounded.size else math.hypot(error, norm(d.absolute))
            size = math.hypot(size, norm(d.size))
            failures += tolerance.failures(d).size if tolerance else how_many(differs)
        else:
            failures += how_many(differs)
    verdict = "fail" if failures else "close" if mismatches else "exact"
    row = TensorVerdict(
        got.name, got.element.name, got.shape, got.count, verdict, mismatches, failures
    )
    return replace(row, rel_l2=error / size if size else math.inf) if error else row
