"""Where a kernel departs from the call as it was given: it casts an input, or rounds a constant.

`check` then judges the output against a reference that does the same, which shows whether the rest
of the kernel is right. The departure's own error still counts, and the report gives it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from bf16cli.commands.check.record import VERDICTS, Cause, CheckRecord, PassesWith, Reason
from bf16cli.commands.check.whole_error import whole_error
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import BF16, F16, TF32, FloatFormat, Format
from bf16cli.formats.encoding import to_bits
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.rounding import NEAREST, Mode, Rounding
from bf16cli.reference.base import Reference
from bf16cli.report.records import Finding
from bf16cli.stats import thresholds as stats_thresholds
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Tensor, element_of
from bf16cli.text import joined

CAST_INPUTS, ROUNDED_CONSTANT = "cast-inputs", "rounded-constant"
# What a matmul's or an attention's cast of its inputs to another format than the output's is named.
NAMED_CASTS: dict[Format, str] = {BF16: "bf16-inputs", TF32: "tf32-inputs"}
# A departure that makes a relative L2 error of over this many epsilons is no mere rounding. A cast
# alone makes about a quarter of one, so the op has magnified it 30 times.
_GROSS_EPSILONS = 8
# Another guess at what the kernel does must leave under this share of the misfit.
CLEARLY_BETTER = 0.8
# The formats that kernels cast wide inputs to. Tensor cores truncate to tf32, and cuBLAS rounds.
_CASTS = ((BF16, NEAREST), (F16, NEAREST), (TF32, NEAREST), (TF32, Rounding(Mode.TRUNCATE)))


def is_gross(rel_l2: float, fmt: Format, without_outliers: float = 0) -> bool:
    """A few large values must not hide that the rest is ruined."""
    limit = _GROSS_EPSILONS * fmt.epsilon
    return rel_l2 > limit or without_outliers > max(limit, stats_thresholds.DAMAGED_ERROR)


def is_explained(record: CheckRecord) -> bool:
    return record.verdict != "fail" or bool(record.cause and record.cause.explained)


def _cast_finding(inputs: Mapping[str, Tensor], fmt: Format, rel_l2: float, also: str) -> Finding:
    scalars = {name: t.values(0, 1) for name, t in inputs.items() if t.count == 1}
    changes = "".join(
        f" There {name} = {brief(value[0])} becomes {brief(round_array(value, fmt)[0], 9)}."
        for name, value in scalars.items()
    )
    message = (
        f"The kernel seems to cast {joined(list(inputs))} to {fmt.name} first{also}.{changes}"
        f" Against the inputs as given, the relative L2 error is {rough(rel_l2)}."
    )
    return Finding(CAST_INPUTS, sum(t.count for t in inputs.values()), message, rel_l2)


def failed_by(record: CheckRecord, cause_id: str, headline: str, advice: str) -> CheckRecord:
    cause = Cause(cause_id, 1.0, f'{advice} If it is meant, add `allow="{cause_id}"`.')
    reason = record.reason if record.reason not in (None, Reason.STRICT) else Reason.KNOWN_MISTAKE
    return replace(
        record,
        verdict="fail",
        reason=reason,
        cause=cause,
        headline=headline,
        passes_with=PassesWith(),
    )


def as_usual(record: CheckRecord, headline: str) -> CheckRecord:
    """A pass that needs a departure as its excuse."""
    if record.verdict == "fail":
        return record
    verdict = max(record.verdict, "usual", key=VERDICTS.index)
    return replace(record, verdict=verdict, headline=headline)


def _allowed(record: CheckRecord, fmt: Format) -> CheckRecord:
    return as_usual(record, f"It is right for inputs that are cast to {fmt.name}, as allowed.")


def with_own_cast(
    record: CheckRecord,
    inputs: Mapping[str, Tensor],
    as_given: Callable[[], Reference],
    got: Tensor,
    report_options: ReportOptions,
    workers: Workers,
) -> CheckRecord:
    """For a record whose reference has these inputs cast to the output's format."""
    if not inputs:
        return record
    reference = as_given()
    fmt, own = reference.fmt, record.rel_error.l2_finite
    # Beside another gross error, nothing tells whether the inputs were cast.
    if record.verdict == "fail" and is_gross(2 * record.rel_error.l2, fmt):
        return record
    distance = whole_error(reference, got, workers)
    has_overflow = distance.unbounded > record.nonfinite_mismatches
    if not distance.mismatches and not has_overflow:
        # The cast changes no result, as before a ReLU.
        return record
    rel_l2 = math.inf if has_overflow else distance.plain.relative
    finding = _cast_finding(inputs, fmt, rel_l2, ", so the figures below are for such inputs")
    record = replace(record, findings=[finding, *record.findings], has_cast_inputs=True)
    # Independent errors add as squares, so this is the cast's own part.
    of_cast = math.sqrt(max(0, distance.normal.relative**2 - own**2))
    is_meant = record.compute != "ideal"
    if is_meant or record.reason not in (None, Reason.STRICT):
        return record
    # Where the kernel has large errors of its own, those of the rest may be its own too.
    of_the_rest = distance.ordinary.relative if record.verdict in ("exact", "close") else 0
    if not has_overflow and not is_gross(of_cast, fmt, of_the_rest):
        return record
    are_constants = all(tensor.count == 1 for tensor in inputs.values())
    if {
        CAST_INPUTS,
        NAMED_CASTS.get(fmt),
        are_constants and ROUNDED_CONSTANT,
    } & report_options.allowed:
        return _allowed(record, fmt)
    names = joined(list(inputs))
    loss = "NaN or inf" if has_overflow else f"a relative L2 error of {rough(rel_l2)}"
    if not has_overflow and not is_gross(of_cast, fmt):
        loss = f"a relative L2 error of {rough(of_the_rest)} in all but the largest results"
    headline = f"The cast of {names} to {fmt.name} makes {loss}."
    return failed_by(record, CAST_INPUTS, headline, f"Keep {names} wide until the result is known.")


def _cast(tensor: Tensor, fmt: Format, rounding: Rounding) -> Tensor:
    def read(start: int, stop: int) -> Array:
        return to_bits(round_array(tensor.values(start, stop), fmt, rounding), fmt)

    return replace(tensor, element=element_of(fmt), read=read)


@fast_dataclass
class OtherCast:
    """A cast of inputs to another format than the output's. It passes only if it is allowed."""

    cause_id: str
    fmt: Format
    # The inputs that it changes, as given and as cast.
    given: Mapping[str, Tensor]
    cast: Mapping[str, Tensor]

    def is_allowed(self, report_options: ReportOptions) -> bool:
        return bool({CAST_INPUTS, self.cause_id} & report_options.allowed)

    def verdict(
        self, record: CheckRecord, if_cast: CheckRecord, report_options: ReportOptions
    ) -> CheckRecord:
        """From the records against the inputs as given, and as cast."""
        rel_l2, names = record.rel_error.l2, joined(list(self.given))
        if self.is_allowed(report_options):
            also = ", so the figures below are for such inputs"
            finding = _cast_finding(self.given, self.fmt, rel_l2, also)
            findings = [finding, *if_cast.findings]
            return _allowed(replace(if_cast, findings=findings, has_cast_inputs=True), self.fmt)
        if if_cast.reason not in (None, Reason.STRICT):
            return record
        record = replace(
            record, findings=[_cast_finding(self.given, self.fmt, rel_l2, ""), *record.findings]
        )
        headline = f"It is right only for inputs that are cast to {self.fmt.name}."
        advice = "Turn TF32 off." if self.fmt is TF32 else f"Keep {names} wide."
        return failed_by(record, self.cause_id, headline, advice)


def other_casts(
    inputs: Mapping[str, Tensor], fmt: Format, is_contraction: bool
) -> Iterator[OtherCast]:
    for narrow, rounding in _CASTS:
        if (
            narrow is fmt
            or not isinstance(fmt, FloatFormat)
            or (narrow is TF32 and not is_contraction)
        ):
            continue
        given = {
            name: tensor
            for name, tensor in inputs.items()
            if tensor.element.is_float and tensor.count > 1 and not tensor.is_exact_in(narrow)
        }
        cause_id = NAMED_CASTS.get(narrow, CAST_INPUTS) if is_contraction else CAST_INPUTS
        cast = {name: _cast(tensor, narrow, rounding) for name, tensor in given.items()}
        # Inputs that all underflow give what an output that was never written has too.
        if any(part.any() for tensor in cast.values() for part in tensor.chunks()):
            yield OtherCast(cause_id, narrow, given, cast)


def with_other_cast(
    record: CheckRecord,
    casts: Iterable[OtherCast],
    misfit: Callable[[Mapping[str, Tensor]], float],
    judged: Callable[[Mapping[str, Tensor]], CheckRecord],
    report_options: ReportOptions,
) -> CheckRecord | None:
    """The verdict if one of the casts fits the output. Both functions take inputs to replace."""
    if record.reason in (None, Reason.STRICT) or not (casts := list(casts)):
        return None
    # f16 and tf32 give the same values in f16's range, so one that is allowed comes first.
    casts.sort(key=lambda cast: (not cast.is_allowed(report_options), cast.fmt is F16))
    best, least = None, misfit({})
    for cast in casts:
        if (own := misfit(cast.cast)) < CLEARLY_BETTER * least:
            best, least = cast, own
    if best:
        found = best.verdict(record, judged(best.cast), report_options)
        return found if found is not record else None
    # Under another fault no cast fits clearly, but one that is meant may let that fault be named.
    meant = (cast for cast in casts if cast.is_allowed(report_options) and not is_explained(record))
    verdicts = (cast.verdict(record, judged(cast.cast), report_options) for cast in meant)
    return next(filter(is_explained, verdicts), None)
