"""What a report notices by itself. Each finding is one function, with its threshold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from bf16cli.analysis.deviation import Deviation
from bf16cli.analysis.job import Batch
from bf16cli.analysis.problem import Problem
from bf16cli.analysis.records import Finding
from bf16cli.analysis.statistics import Sums
from bf16cli.analysis.sums import how_many, ratio
from bf16cli.floats.arrays import Array
from bf16cli.floats.formats import BF16, F16
from bf16cli.floats.printing import brief
from bf16cli.ops.records import Compute
from bf16cli.text import counted, percent

# A result that is off by this share of its reference is damaged. Most findings look only at those.
DAMAGED = 0.25
# Arithmetic that changes a result by this share has cancelled it.
CANCELLED = 0.5
SATURATED_SHARE = 0.01
ABSORBED_SHARE = 0.1


@dataclass
class Sighting:
    count: int
    # Words the finding from the sums over all batches. Workers send it, so it is no closure.
    message: Callable[[Sums], str]
    sums: dict[str, float] = field(default_factory=dict)
    min_share: float = 0.0


def _fill(template: str, sums: Sums) -> str:
    """{n} is the count, and {s} and {verb_s} are the endings of a noun and a verb that agree."""
    count = sums["count"]
    return template.format(n=f"{count:,}", s="s" * (count != 1), verb_s="s" * (count == 1))


def _sighted(found: Array, template: str, min_share: float = 0.0) -> Sighting | None:
    count = how_many(found)
    return Sighting(count, partial(_fill, template), min_share=min_share) if count else None


@dataclass
class Evidence:
    problem: Problem
    batch: Batch
    deviation: Deviation
    # The accurate form on the cast inputs.
    exact: Array
    # The gradient as taken from the stored forward result, where the op has such a one.
    from_output: Array | None

    @cached_property
    def damaged(self) -> Array:
        d = self.deviation
        if d.max_relative < DAMAGED and not (d.zero_references and d.max_ulp > 1):
            return d.one_sided
        is_off = d.relative >= DAMAGED
        if d.zero_references:
            is_off |= (d.size == 0) & (d.absolute > 0)
        is_off[d.one_sided] = True
        return np.flatnonzero(is_off)

    def pick(self, values: Array) -> Array:
        """The values at the damaged elements."""
        return values[self.damaged] if values.size > 1 else values.repeat(self.damaged.size)

    @cached_property
    def result(self) -> Array:
        return self.pick(self.deviation.given_result)

    @cached_property
    def reference(self) -> Array:
        return self.pick(self.deviation.given_reference)

    def example(self, found: Array) -> str:
        """The first of the found damaged elements, in words."""
        at = int(np.argmax(found))
        inputs = [f"{n} = {brief(self.pick(v)[at])}" for n, v in self.batch.inputs.items()]
        where = f"at {', '.join(inputs[:3])} " if inputs else ""
        return f"{where}it is {brief(self.result[at])}, not {brief(self.reference[at])}"

    def sighting(self, found: Array, what: str, remedy: str) -> Sighting | None:
        """`found` marks damaged elements, and `what` continues 'N results ...'."""
        if not found.any():
            return None
        return _sighted(found, f"{{n}} result{{s}} {what}: {self.example(found)}. {remedy}")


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


def saturated_probability(seen: Evidence) -> Sighting | None:
    inputs, rounded = seen.batch.inputs, seen.batch.rounded
    if not seen.damaged.size:
        return None
    p, cast, target = (seen.pick(v) for v in (inputs["p"], rounded["p"], rounded["t"]))
    high, low = (cast == 1) & (p < 1), (cast == 0) & (p > 0)
    wrong = (high & (target < 1)) | (low & (target > 0))
    sums = {
        "saturated": how_many(high | low),
        "low": how_many(low),
        "hard": how_many(wrong & (target == 1 - cast)),
        "error": float(seen.pick(seen.deviation.absolute)[wrong].sum(dtype=np.float64)),
    }
    is_plain_loss = "w" not in inputs and "g" not in inputs
    return Sighting(how_many(wrong), partial(_word_saturation, is_plain_loss), sums)


def epsilon_underflow(seen: Evidence) -> Sighting | None:
    if "g" not in seen.batch.inputs or seen.problem.fmt is BF16:
        return None
    at_edge = np.isin(seen.pick(seen.batch.rounded["p"]), (0, 1))
    return seen.sighting(
        at_edge & ~np.isfinite(seen.result),
        f"divide{{verb_s}} by zero, since the epsilon 1e-12 rounds to 0 in {seen.problem.fmt.name}",
        "Use bce_with_logits, or keep the loss in f32.",
    )


def saturated_output(seen: Evidence) -> Sighting | None:
    d = seen.deviation
    if "g" in seen.batch.inputs:
        return None
    return _sighted(
        (np.abs(d.result) == 1) & (d.size < 1),
        "{n} result{s} saturate{verb_s} at a magnitude of exactly 1, so 1 - y, its log and a"
        " gradient taken from y are lost. Work from the input (log_sigmoid, bce_with_logits),"
        " or keep y in f32.",
        SATURATED_SHARE,
    )


def vanishing_gradient(seen: Evidence) -> Sighting | None:
    if seen.from_output is None:
        return None
    return _sighted(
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
    return _sighted(
        lost,
        f"In {{n}} result{{s}} the smaller operand is absorbed and changes nothing: at"
        f" {brief(first)} the spacing is {brief(seen.problem.fmt.spacing(first))}."
        " Keep the larger operand in f32, or round stochastically.",
        ABSORBED_SHARE,
    )


def overflow(seen: Evidence) -> Sighting | None:
    fmt = seen.problem.fmt
    if fmt.integer_range:
        reference, (low, high) = seen.deviation.reference, fmt.integer_range
        return _sighted(
            (reference < low - 0.5) | (reference > high + 0.5),
            f"{{n}} result{{s}} saturate{{verb_s}} at the ends of {fmt.name}, {low} and {high}."
            " Choose a smaller scale.",
        )
    is_beyond = np.isinf(seen.result) | (np.abs(seen.reference) > fmt.max_value)
    return seen.sighting(
        is_beyond & np.isfinite(seen.reference),
        f"overflow{{verb_s}} ({fmt.name} ends at {brief(fmt.max_value)})",
        "Scale the data down" + (", or use bf16." if fmt is not BF16 else ", or work in logs."),
    )


def new_nan(seen: Evidence) -> Sighting | None:
    fmt = seen.problem.fmt
    is_overflow = not fmt.has_infinity and np.abs(seen.reference) > fmt.max_value
    return seen.sighting(
        np.isnan(seen.result) & ~np.asarray(is_overflow),
        "become{verb_s} NaN",
        "Look for 0/0, 0*inf or inf - inf with --steps, and keep that step in f32.",
    )


def underflow(seen: Evidence) -> Sighting | None:
    fmt = seen.problem.fmt
    if fmt.integer_range:
        return None
    limit = fmt.min_normal if seen.problem.rounding.ftz else fmt.min_subnormal
    return seen.sighting(
        (seen.result == 0) & (np.abs(seen.reference) < limit),
        f"underflow{{verb_s}} to 0 ({fmt.name} ends at {brief(limit, 3)})",
        "If they matter, scale the data up" + (", or use bf16." if fmt is F16 else "."),
    )


def cancellation(seen: Evidence) -> Sighting | None:
    problem, exact = seen.problem, seen.pick(seen.exact)
    if problem.accumulator or problem.fmt.integer_range:
        return None
    lost = np.abs(seen.result - exact) >= CANCELLED * np.abs(exact)
    lost &= np.isfinite(seen.result) & (np.abs(exact) >= problem.fmt.min_normal)
    lost &= np.abs(exact) <= problem.fmt.max_value
    if problem.compute is Compute.STEPWISE:
        where, remedy = "the rounded steps", "Compute this in f32 and round once at the end."
    else:
        where = "the f32 formula"
        remedy = "The usual kernels do the same; it matters only if you need such small values."
    return seen.sighting(lost, f"lose{{verb_s}} all digits to cancellation in {where}", remedy)


def input_overflow(seen: Evidence) -> Sighting | None:
    fmt, batch = seen.problem.fmt, seen.batch
    for name, cast in batch.rounded.items():
        if not (held := np.isfinite(cast)).all():
            return _sighted(
                np.isfinite(batch.inputs[name]) & ~held,
                f"{{n}} input{{s}} overflow{{verb_s}} in the cast, as {fmt.name} ends at"
                f" {brief(fmt.max_value)}. Scale the data down.",
            )
    return None


Detector = Callable[[Evidence], Sighting | None]

# Those that an op asks for by id.
_DECLARED: dict[str, Detector] = {
    "saturated-probability": saturated_probability,
    "epsilon-underflow": epsilon_underflow,
    "saturated-output": saturated_output,
    "vanishing-gradient": vanishing_gradient,
    "absorption": absorption,
}
_ON_DAMAGE: dict[str, Detector] = {
    "overflow": overflow,
    "new-nan": new_nan,
    "cancellation": cancellation,
    "underflow": underflow,
}


class FindingTally:
    def __init__(self, problem: Problem) -> None:
        op = problem.call.op if problem.call else None
        self._always = (
            {name: _DECLARED[name] for name in op.findings if name in _DECLARED} if op else {}
        )
        self._always["input-overflow"] = input_overflow
        self._first: dict[str, Sighting] = {}
        self._sums: dict[str, Sums] = {}

    def add(self, seen: Evidence) -> None:
        is_damaged = seen.damaged.size or seen.problem.fmt.integer_range
        for name, detect in (self._always | _ON_DAMAGE if is_damaged else self._always).items():
            if sighting := detect(seen):
                self._sums.setdefault(name, Sums()).add(count=sighting.count, **sighting.sums)
                if sighting.count:
                    self._first.setdefault(name, sighting)

    def merge(self, later: "FindingTally") -> None:
        self._first = later._first | self._first
        for name, sums in later._sums.items():
            self._sums.setdefault(name, Sums()).update(sums)

    def findings(self, results: int, absolute_error: float) -> Iterator[Finding]:
        for name in (*self._always, *_ON_DAMAGE):
            if sighting := self._first.get(name):
                sums = self._sums[name]
                sums.add(absolute=absolute_error)
                if sums["count"] >= sighting.min_share * results:
                    yield Finding(name, sums["count"], sighting.message(sums))
