"""Error statistics that are gathered batch by batch and merged in order."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from bf16cli.analysis.measures.deviation import SPARSE, Deviation
from bf16cli.analysis.measures.sums import how_many, largest, ratio, total, total_of_squares
from bf16cli.analysis.records import (
    AbsoluteError,
    Bin,
    ElementError,
    Errors,
    RelativeError,
    UlpError,
)
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import to_bits

HISTOGRAM_EDGES = (0.0, 0.5, 1.0, 4.0, 16.0, 64.0, 256.0)

Indexer = Callable[[int], tuple[int, ...]]


@dataclass(frozen=True)
class Sample:
    """One element, kept for a report."""

    position: int
    inputs: tuple[float, ...]
    reference: float
    result: float
    expected: float
    abs_error: float
    ulp_error: float

    @classmethod
    def of(cls, deviation: Deviation, at: int, start: int, inputs: Mapping[str, Array]) -> "Sample":
        is_unbounded = deviation.one_sided.size and at in deviation.one_sided
        return cls(
            start + at,
            tuple(float(values[at % values.size]) for values in inputs.values()),
            float(deviation.given_reference[at]),
            float(deviation.given_result[at]),
            float(deviation.given_expected[at]),
            math.inf if is_unbounded else float(deviation.absolute[at]),
            math.inf if is_unbounded else float(deviation.ulp[at]),
        )

    def record(self, fmt: Format, index: Indexer) -> ElementError:
        result, expected = to_bits(np.array([self.result, self.expected], np.float32), fmt).tolist()
        return ElementError(
            index(self.position),
            self.inputs,
            self.reference,
            self.result,
            self.abs_error,
            self.ulp_error,
            fmt.hex(result),
            self.expected,
            fmt.hex(expected),
        )


@dataclass
class Worst:
    """The elements with the largest ULP error; among equals, the first."""

    limit: int
    samples: list[Sample] = field(default_factory=list)

    def add(
        self,
        deviation: Deviation,
        start: int,
        inputs: Mapping[str, Array],
        among: Array | None = None,
    ) -> None:
        """`among` restricts the choice to those positions."""
        bar = self.samples[-1].ulp_error if self.limit and len(self.samples) == self.limit else -1
        if not self.limit or (deviation.max_ulp <= bar and not deviation.one_sided.size):
            return
        errors = deviation.ulp
        if deviation.unmeasured is not None:
            errors = errors.copy()
            errors[deviation.one_sided] = np.inf
            if deviation.apart is not None:
                errors[deviation.apart] = -1
        if among is None and bar < 0 and errors.size > 64 * self.limit:
            # The least of some blocks' maxima is a quick bound on the errors that matter.
            usable = errors[: errors.size - errors.size % self.limit]
            among = np.flatnonzero(errors >= usable.reshape(self.limit, -1).max(axis=1).min())
        places = np.flatnonzero(errors > bar) if among is None else among
        places = places[errors[places] > bar]
        chosen = places[np.argsort(-errors[places], kind="stable")[: self.limit]]
        self.merge([Sample.of(deviation, at, start, inputs) for at in chosen.tolist()])

    def merge(self, later: list[Sample]) -> None:
        self.samples = sorted(self.samples + later, key=lambda s: -s.ulp_error)[: self.limit]


class Sums(Counter[str]):
    """Named sums, which `update` merges. Unlike a Counter's, they may be floats."""

    def add(self, **terms: float) -> None:
        for name, term in terms.items():
            self[name] = self.get(name, 0) + term  # type: ignore[assignment]


class ErrorTally:
    def __init__(self, top: int) -> None:
        self.sums = Sums()
        self.maxima = {"absolute": 0.0, "relative": 0.0, "ulp": 0.0}
        self.above = [0] * len(HISTOGRAM_EDGES)
        self.worst = Worst(top)

    def add(self, deviation: Deviation, start: int, inputs: Mapping[str, Array]) -> None:
        d, sums = deviation, self.sums
        skipped = d.result.size - d.measured
        sums.add(
            measured=d.measured,
            nonzero=d.result.size - max(d.zero_references, skipped),
            reference_squares=total_of_squares(d.size),
        )
        if d.max_ulp:
            self._add_errors(d)
        if d.unmeasured is not None:
            results = d.given_result[d.one_sided]
            sums.add(
                nonfinite_mismatches=results.size,
                new_nan=how_many(np.isnan(results)),
                new_inf=how_many(np.isinf(results)),
                nonfinite_inputs=0 if d.apart is None else how_many(d.apart),
            )
        self.worst.add(d, start, inputs)

    def _add_errors(self, d: Deviation) -> None:
        sums, squares = self.sums, total_of_squares(d.absolute)
        sums.add(
            absolute=total(d.absolute),
            absolute_squares=squares,
            relative=total(d.relative),
            relative_squares=total_of_squares(d.relative),
            ulp=total(d.ulp),
            ulp_squares=total_of_squares(d.ulp),
        )
        self._raise_maxima(
            {"absolute": largest(d.absolute), "relative": d.max_relative, "ulp": d.max_ulp}
        )
        errors = d.ulp
        for place, edge in enumerate(HISTOGRAM_EDGES):
            if edge < d.max_ulp:
                is_above = errors > edge
                count = how_many(is_above)
                self.above[place] += count
                if count < SPARSE * errors.size and place + 1 < bisect_left(
                    HISTOGRAM_EDGES, d.max_ulp
                ):
                    errors = errors.compress(is_above)
        if d.mismatches:
            outward = how_many(np.abs(d.result[d.differing]) > np.abs(d.expected[d.differing]))
            sums.add(outward=outward, inward=d.mismatches - outward)
        if d.max_relative >= 1:
            sums.add(new_zero=how_many(d.given_result[d.damaged] == 0))

    def _raise_maxima(self, others: Mapping[str, float]) -> None:
        self.maxima = {name: max(value, others[name]) for name, value in self.maxima.items()}

    def merge(self, later: "ErrorTally") -> None:
        self.sums.update(later.sums)
        self._raise_maxima(later.maxima)
        self.above = [mine + theirs for mine, theirs in zip(self.above, later.above, strict=True)]
        self.worst.merge(later.worst.samples)

    def record(self, fmt: Format, index: Indexer) -> Errors:
        sums, count = self.sums, int(self.sums["measured"])

        def moments(name: str, over: int) -> tuple[float, float, float]:
            mean_square = ratio(sums[f"{name}_squares"], over)
            return self.maxima[name], ratio(sums[name], over), math.sqrt(mean_square)

        squares, signal = sums["absolute_squares"], sums["reference_squares"]
        l2 = math.inf if squares and not signal else math.sqrt(ratio(squares, signal))
        bounds, above = (0.0, *HISTOGRAM_EDGES, math.inf), (count, *self.above, 0)
        return Errors(
            measured=count,
            abs_error=AbsoluteError(*moments("absolute", count)),
            rel_error=RelativeError(*moments("relative", sums["nonzero"]), l2),
            ulp_error=UlpError(
                *moments("ulp", count), ratio(sums["outward"] - sums["inward"], count)
            ),
            histogram=[
                Bin(bounds[n], bounds[n + 1], above[n] - above[n + 1])
                for n in range(len(bounds) - 1)
            ],
            new_nan=int(sums["new_nan"]),
            new_inf=int(sums["new_inf"]),
            new_zero=int(sums["new_zero"]),
            nonfinite_mismatches=int(sums["nonfinite_mismatches"]),
            nonfinite_inputs=int(sums["nonfinite_inputs"]),
            worst=[sample.record(fmt, index) for sample in self.worst.samples],
        )
