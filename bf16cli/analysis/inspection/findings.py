"""What a report notices by itself. Each finding is one function, with its threshold."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bf16cli.analysis.inspection.evidence import Damage, Evidence, Sighting, sighted
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.analysis.measures.statistics import Sums
from bf16cli.analysis.measures.sums import how_many, ratio
from bf16cli.analysis.records import Finding
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16, F16, INTEGER_FORMATS
from bf16cli.formats.printing import brief
from bf16cli.ops.records import Compute
from bf16cli.tensors.tensor import CHUNK
from bf16cli.text import counted, percent

# Arithmetic that changes a result by this share has cancelled it.
CANCELLED = 0.5
CROSSING_SHARE = 0.01
SATURATED_SHARE = 0.01
ABSORBED_SHARE = 0.1


def _spelled(count: int) -> str:
    words = ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
    return words[count - 1] if count <= len(words) else f"{count:,}"


def _word_saturation(is_plain_loss: bool, sums: Sums) -> str:
    count, saturated = sums["count"], sums["saturated"]
    side = "0" if sums["low"] == saturated else "0 or 1" if sums["low"] else "1.0"
    have, cost = ("has", "costs 100") if count == 1 else ("have", "cost 100 each")
    harm = "a target on the other side"
    if is_plain_loss and sums["hard"] == count and side != "0 or 1":
        harm = f"target {int(side == '0')} and {cost}"
    if share := min(1, ratio(sums["error"], sums["absolute"])):
        harm += f": {percent(share)} of the error"
    return (
        f"{counted(saturated, 'prediction rounds', 'predictions round')} to {side} (saturation)."
        f" {_spelled(count)} {have} {harm}. Use bce_with_logits, or keep the loss in f32."
    )


def saturated_probability(seen: Damage) -> Sighting | None:
    inputs = seen.inputs
    p, cast, target = inputs["p"], seen.rounded["p"], seen.rounded["t"]
    high, low = (cast == 1) & (p < 1), (cast == 0) & (p > 0)
    wrong = (high & (target < 1)) | (low & (target > 0))
    sums = {
        "saturated": how_many(high | low),
        "low": how_many(low),
        "hard": how_many(wrong & (target == 1 - cast)),
        "error": float(seen.absolute[wrong].sum(dtype=np.float64)),
    }
    is_plain_loss = "w" not in inputs and "g" not in inputs
    return Sighting(how_many(wrong), partial(_word_saturation, is_plain_loss), sums)


def epsilon_underflow(seen: Damage) -> Sighting | None:
    if "g" not in seen.inputs or seen.problem.fmt is BF16:
        return None
    at_edge = np.isin(seen.rounded["p"], (0, 1))
    return seen.sighting(
        at_edge & ~np.isfinite(seen.result),
        f"divide{{verb_s}} by zero, since the epsilon 1e-12 rounds to 0 in {seen.problem.fmt.name}",
        "Use bce_with_logits, or keep the loss in f32.",
    )


def saturated_output(seen: Evidence) -> Sighting | None:
    d = seen.deviation
    if "g" in seen.batch.inputs:
        return None
    return sighted(
        (np.abs(d.result) == 1) & (d.size < 1),
        "{n} result{s} saturate{verb_s} at a magnitude of exactly 1, so 1 - y, its log and a"
        " gradient taken from y are lost. Work from the input (log_sigmoid, bce_with_logits),"
        " or keep y in f32.",
        SATURATED_SHARE,
    )


def vanishing_gradient(seen: Evidence) -> Sighting | None:
    if seen.from_output is None:
        return None
    return sighted(
        (seen.from_output == 0) & (seen.deviation.result != 0),
        "PyTorch takes this gradient from the stored result y, and there it vanishes for {n}"
        " element{s} whose gradient from x, shown here, does not. Keep the forward result in f32,"
        " or differentiate from x.",
    )


def absorption(seen: Evidence) -> Sighting | None:
    a, b = (np.abs(seen.batch.rounded[name]) for name in ("a", "b"))
    size = np.abs(seen.deviation.result)
    lost = (size == np.maximum(a, b)) & (np.minimum(a, b) > 0)
    first = float(size[np.argmax(lost)])
    return sighted(
        lost,
        f"In {{n}} result{{s}} the smaller operand is absorbed and changes nothing: at"
        f" {brief(first)} the spacing is {brief(seen.problem.fmt.spacing(first))}."
        " Keep the larger operand in f32, or round stochastically.",
        ABSORBED_SHARE,
    )


def integer_saturation(seen: Evidence) -> Sighting | None:
    fmt, reference = seen.problem.fmt, seen.deviation.reference
    if fmt not in INTEGER_FORMATS:
        return None
    low, high = fmt.lowest, fmt.max_value
    return sighted(
        (reference < low - 0.5) | (reference > high + 0.5),
        f"{{n}} result{{s}} saturate{{verb_s}} at the ends of {fmt.name}, {low} and {high}."
        " Choose a smaller scale.",
    )


def overflow(seen: Damage) -> Sighting | None:
    fmt = seen.problem.fmt
    is_beyond = np.isinf(seen.result) | (np.abs(seen.reference) > fmt.max_value)
    return seen.sighting(
        is_beyond & np.isfinite(seen.reference),
        f"overflow{{verb_s}} ({fmt.name} ends at {brief(fmt.max_value)})",
        "Scale the data down" + (", or use bf16." if fmt is not BF16 else ", or work in logs."),
    )


def new_nan(seen: Damage) -> Sighting | None:
    fmt = seen.problem.fmt
    is_overflow = np.isnan(fmt.overflow_value) and np.abs(seen.reference) > fmt.max_value
    return seen.sighting(
        np.isnan(seen.result) & ~np.asarray(is_overflow),
        "become{verb_s} NaN",
        "Look for 0/0, 0*inf or inf - inf with --steps, and keep that step in f32.",
    )


def underflow(seen: Damage) -> Sighting | None:
    fmt = seen.problem.fmt
    limit = fmt.min_normal if seen.problem.rounding.ftz else fmt.min_positive
    return seen.sighting(
        (seen.result == 0) & (np.abs(seen.reference) < limit),
        f"underflow{{verb_s}} to 0 ({fmt.name} ends at {brief(limit, 3)})",
        "If they matter, scale the data up" + (", or use bf16." if fmt is F16 else "."),
    )


def cancellation(seen: Damage) -> Sighting | None:
    problem, exact = seen.problem, seen.exact
    if problem.accumulator:
        return None
    lost = np.abs(seen.result - exact) >= CANCELLED * np.abs(exact)
    lost &= np.isfinite(seen.result) & (np.abs(exact) >= problem.fmt.min_normal)
    lost &= np.abs(exact) <= problem.fmt.max_value
    if problem.compute is Compute.STEPWISE:
        where, remedy = "the rounded steps", "Compute this in f32 and round once at the end."
    else:
        where = "the f32 formula"
        remedy = "The usual kernels do the same; it matters only if you need such small values."
    found = seen.sighting(lost, f"lose{{verb_s}} all digits to cancellation in {where}", remedy)
    # Gradients and expressions cross zero on healthy data, where a few always cancel.
    if found and (not problem.call or problem.call.variant.backward):
        found.min_share = CROSSING_SHARE
    return found


def input_overflow(seen: Evidence) -> Sighting | None:
    if seen.nonfinite_cast is None:
        return None
    fmt, apart = seen.problem.fmt, seen.deviation.apart
    return sighted(
        seen.nonfinite_cast if apart is None else seen.nonfinite_cast & ~apart,
        f"{{n}} input{{s}} overflow{{verb_s}} in the cast, as {fmt.name} ends at"
        f" {brief(fmt.max_value)}. Scale the data down.",
    )


_ON_DAMAGE: dict[str, Callable[[Damage], Sighting | None]] = {
    "saturated-probability": saturated_probability,
    "epsilon-underflow": epsilon_underflow,
    "overflow": overflow,
    "new-nan": new_nan,
    "cancellation": cancellation,
    "underflow": underflow,
}
_ON_BATCHES: dict[str, Callable[[Evidence], Sighting | None]] = {
    "input-overflow": input_overflow,
    "integer-saturation": integer_saturation,
    "saturated-output": saturated_output,
    "vanishing-gradient": vanishing_gradient,
    "absorption": absorption,
}
# Every op has these; it asks for the others by id.
_GENERAL = ("input-overflow", "overflow", "new-nan", "cancellation", "underflow")


class FindingTally:
    def __init__(self, problem: Problem) -> None:
        declared = problem.call.op.findings if problem.call else ()
        self._ids = (
            ("integer-saturation",) if problem.fmt in INTEGER_FORMATS else declared + _GENERAL
        )
        self._first: dict[str, Sighting] = {}
        self._sums: dict[str, Sums] = {}
        self._damaged: list[list[Array]] = []

    def _note(self, name: str, sighting: Sighting | None) -> None:
        if sighting:
            self._sums.setdefault(name, Sums()).add(count=sighting.count, **sighting.sums)
            if sighting.count:
                self._first.setdefault(name, sighting)

    def add(self, seen: Evidence) -> None:
        for name in filter(_ON_BATCHES.__contains__, self._ids):
            self._note(name, _ON_BATCHES[name](seen))
        if seen.deviation.damaged.size:
            self._damaged.append(seen.damaged_columns())
            if sum(columns[0].size for columns in self._damaged) > CHUNK // 2:
                self.flush(seen.problem)

    def flush(self, problem: Problem) -> None:
        """Damaged elements are few, so those of many batches are examined together."""
        if self._damaged:
            damage, self._damaged = Damage.of(problem, self._damaged), []
            for name in filter(_ON_DAMAGE.__contains__, self._ids):
                self._note(name, _ON_DAMAGE[name](damage))

    def merge(self, later: "FindingTally") -> None:
        self._first = later._first | self._first
        for name, sums in later._sums.items():
            self._sums.setdefault(name, Sums()).update(sums)

    def findings(self, results: int, absolute_error: float) -> Iterator[Finding]:
        for name in filter(self._first.__contains__, self._ids):
            sighting, sums = self._first[name], self._sums[name]
            sums.add(absolute=absolute_error)
            if sums["count"] >= sighting.min_share * results:
                yield Finding(name, sums["count"], sighting.message(sums))
