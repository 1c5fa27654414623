"""Finds the variant of a fault that fits best, such as the tile size at which a sum is rounded.

A replay is slow, so every variant is tried on a few results, and only the best on the whole sample.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, Generic, TypeVar

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.contraction.noise import (
    ContractionObservation,
    has_enough_errors,
    misfit_at,
    predict_within_noise,
    search_state,
)
from bf16cli.commands.check.faults.prediction import Prediction
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.reference.blocked import BLOCK, KnownKernel, Piece, Placed, replayed

# A function that gives a faulty kernel's results before its last cast, and the message for it.
Variant = tuple[Callable[[Piece], Array], str]
_Observation = TypeVar("_Observation", bound=ContractionObservation)

# The size of a probe. It is smaller where the sums are long.
_MIN_PROBED, _MAX_PROBED = 4, 64


def best_variant(
    variants: Callable[[_Observation], Iterable[Variant[Any]]],
) -> Callable[[_Observation], Iterator[Prediction]]:
    """Turns a function that lists the variants of a fault into a fault model."""

    @wraps(variants)
    def predict(observed: _Observation) -> Iterator[Prediction]:
        if not has_enough_errors(observed) or search_state(observed).is_concluded:
            return
        sample, probe, best = observed.sample, probe_of(observed), None
        to_beat = misfit_at(sample, sample.exact[probe.at], probe.at) / thresholds.EXPLAINING_RATIO
        for kernel, message in variants(observed):
            if (own := misfit_at(sample, probe.run(kernel), probe.at)) < to_beat:
                best, to_beat = (kernel, message), own
        if best:
            kernel, message = best
            yield from predict_within_noise(observed, sample.reference_sample.run(kernel), message)

    return predict


def with_advice(kernels: Iterable[KnownKernel], advice: str) -> Iterator[Variant[Any]]:
    return ((kernel.run, f"{kernel.description} {advice}") for kernel in kernels)


@fast_dataclass
class Probe(Generic[Piece]):
    """The few wrong results on which every variant is tried."""

    # Their indexes in the sample.
    at: Array
    # The operands from which they are computed.
    pieces: list[Placed[Piece]]
    # What a behaviour that is known to be in the kernel adds to them.
    offsets: Array

    def run(self, kernel: Callable[[Piece], Array]) -> Array:
        results: Array = replayed(kernel, self.pieces, self.at.size) + self.offsets
        return results


def probe_of(observed: ContractionObservation) -> Probe[Any]:
    return observed.cached(_choose_probe)


def _choose_probe(observed: ContractionObservation) -> Probe[Any]:
    """Takes results from the matrices with the most errors, so that few matrices must be read."""
    contraction = observed.reference_sample.contraction
    positions = observed.reference_sample.positions
    at = np.flatnonzero(observed.to_explain)
    matrix_of = positions[at] // (contraction.height * contraction.width)
    matrices, errors = np.unique(matrix_of, return_counts=True)
    affordable = max(1, BLOCK // 8 // contraction.costs.per_matrix)
    at = at[np.isin(matrix_of, matrices[np.argsort(-errors)[:affordable]])]
    wanted = max(_MIN_PROBED, min(_MAX_PROBED, BLOCK // contraction.depth))
    at = at[:: 1 + at.size // wanted]
    return Probe(at, list(contraction.pieces(positions[at])), observed.reference_sample.offsets[at])
