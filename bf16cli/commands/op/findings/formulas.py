"""Findings that name a step of a formula."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bf16cli.commands.op import thresholds
from bf16cli.commands.op.findings.ranges import has_less_range
from bf16cli.formats.arrays import round_array
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.ops.expression import walk
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding, FormulaStep, Steps
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span
from bf16cli.text import counted, joined


class _FlagFinding(NamedTuple):
    """The wording of the finding that a step's flag leads to. Both have the same id."""

    what: str
    remedy: str


_FLAG_FINDINGS = {
    Id.CANCELLATION: _FlagFinding(
        "cancels{where}: its operands are nearly equal, so their rounding errors take over",
        "Keep it and its operands in f32{from_inputs}.",
    ),
    Id.ABSORPTION: _FlagFinding(
        "is absorbed{where}: no value changes{there}, as the change is under half the spacing",
        "Keep the larger operand and the result in f32{or_at_random}.",
    ),
    Id.OVERFLOW: _FlagFinding("overflows{where}", "Scale it down{or_widen}."),
    Id.INFINITY: _FlagFinding(
        "has a pole{where}, since rounding took an operand to 0 or to the end of its domain",
        "Keep that operand in f32, or raise the epsilon that guards it.",
    ),
    Id.UNDERFLOW: _FlagFinding("underflows to 0{where}", "If that matters, scale it up{or_widen}."),
    Id.F64_OVERFLOW: _FlagFinding(
        "overflows even in f64{where}, so the reference itself may be wrong",
        "Rewrite the formula so that it stays in range, as by subtracting the maximum.",
    ),
    Id.F64_CANCELLATION: _FlagFinding(
        "cancels even in f64{where}, so the reference itself may be wrong",
        "Rewrite the formula without this difference.",
    ),
}
# For a finding of a step, the findings of the whole formula that would only repeat it.
_EXPLAINS: dict[str, tuple[Id, ...]] = {
    Id.KNOWN_TRAP: (Id.CANCELLATION, Id.INPUT_ROUNDING),
    Id.CANCELLATION: (Id.INPUT_ROUNDING,),
    Id.INFINITY: (Id.OVERFLOW, Id.NEW_NAN),
    Id.OVERFLOW: (Id.NEW_NAN, Id.CANCELLATION),
    Id.UNDERFLOW: (Id.CANCELLATION,),
}


def _min_share(flag: Id) -> float:
    """The share of the elements that must have a flag before it is reported."""
    shares = {
        Id.CANCELLATION: thresholds.MIN_CANCELLED_STEP_SHARE,
        Id.ABSORPTION: thresholds.MIN_ABSORBED_SHARE,
    }
    return shares.get(flag, 0)


def _is_harmful(step: FormulaStep, bound_call: BoundCall) -> bool:
    return step.rel_error_max >= thresholds.HARMFUL_STEP_EPSILONS * bound_call.fmt.epsilon


def _how_to_keep_inputs_wide(followed: Steps, bound_call: BoundCall) -> str:
    """Advice for the inputs that their cast changes. It is empty if the cast changes none."""
    names = [
        s.expression for s in followed.operands or () if s.expression in bound_call.loop.tensors
    ]
    return f"write {joined([f'f32({name}) for {name}' for name in names])}" if names else ""


def _cast_before_f32(followed: Steps, bound_call: BoundCall) -> Iterator[Finding]:
    """Finds an f32(...) part that is wrong only because its inputs were cast before it."""
    formula = bound_call.call.formula
    parts = {formula.spell(node) for node in walk(formula.root) if node.function == "f32"}
    blamed = next((s for s in followed.steps or () if s.expression == followed.blame), None)
    if not blamed or blamed.expression not in parts or blamed.marks:
        return
    is_inherited = _is_harmful(blamed, bound_call) and blamed.added_ulp < 1
    if is_inherited and (whole := _how_to_keep_inputs_wide(followed, bound_call)):
        message = (
            f"The inputs are cast to {bound_call.fmt.name} before f32(...) sees them, and"
            f" the formula magnifies that. To keep them whole, {whole}."
        )
        yield Finding(Id.INPUT_ROUNDING, bound_call.loop.count, message)


def _step_findings(followed: Steps, bound_call: BoundCall) -> Iterator[Finding]:
    total, reported = bound_call.loop.count, set()
    or_widen = (
        ", or keep it in f32" if has_less_range(bound_call.fmt) else ": f32 has the same range"
    )
    whole = _how_to_keep_inputs_wide(followed, bound_call)
    remedies = {
        "or_widen": or_widen,
        "or_at_random": "" if bound_call.method.rounding.is_random else ", or round stochastically",
        "from_inputs": f", from the inputs on: {whole}" if whole else "",
    }
    steps = sorted(
        [*(followed.steps or ()), *(followed.operands or ())], key=lambda step: -step.blame
    )
    for flag, (what, remedy) in _FLAG_FINDINGS.items():
        least = max(1, _min_share(flag) * total)
        step = next((s for s in steps if s.marks.get(flag, 0) >= least), None)
        if step:
            count = step.marks[flag]
            share = "all" if count == total else f"{count:,} of"
            where = f" in {share} {total:,} elements" if total > 1 else ""
            effect = what.format(where=where, there="" if count == total else " there")
            advice = f"Write it as {step.cure}." if step.cure else remedy.format(**remedies)
            if step.cure and flag is Id.INFINITY:
                # No other form helps where the input itself is cast to the pole.
                advice += " If the pole remains, keep the input in f32."
            reported.add(step.expression)
            yield Finding(flag, count, f"{step.expression} {effect}. {advice}")
    for step in steps:
        if step.cure and _is_harmful(step, bound_call) and step.expression not in reported:
            message = f"{step.expression} is a known trap. Write it as {step.cure}."
            yield Finding(Id.KNOWN_TRAP, 1, message)


def _rounded_factors(bound_call: BoundCall, workers: Workers) -> Iterator[Finding]:
    """Finds literal factors whose rounding changes a result, since frameworks differ in that."""
    fmt = bound_call.fmt
    products = [
        node for node in walk(bound_call.call.formula.root) if node.function in ("mul", "div")
    ]
    factors = [
        float(arg.text) for node in products for arg in node.args if arg.function == "literal"
    ]
    inexact = {v: cast for v in factors if (cast := round_array(np.array([v]), fmt).item()) != v}
    if not inexact:
        return
    stepwise = bound_call.evaluation(Compute.STEPWISE)
    plan = bound_call.loop.plan([stepwise, stepwise.under(wide_factors=True)])

    def work(span: Span) -> int:
        return sum(how_many(~same_values(*batch.outputs)) for batch in plan.batches(span))

    if count := sum(workers.map("literals", work, bound_call.loop.tasks())):
        value, cast = next(iter(inexact.items()))
        wrapped = ", ".join(f"f32({repr(v).removesuffix('.0')})" for v in inexact)
        yield Finding(
            Id.ROUNDED_LITERAL,
            count,
            f"The literal {brief(value, 9)} is rounded to {brief(cast, 9)}, as in MindSpore."
            " PyTorch keeps a scalar factor or divisor in f32, which changes"
            f" {counted(count, 'result')}. For that, write {wrapped}.",
        )


def findings_of_formula(
    followed: Steps, general: list[Finding], bound_call: BoundCall, workers: Workers
) -> list[Finding]:
    """The findings of its steps, and then those `general` findings that they do not explain."""
    findings = [*_step_findings(followed, bound_call), *_cast_before_f32(followed, bound_call)]
    if bound_call.method.compute is Compute.STEPWISE:
        findings += _rounded_factors(bound_call, workers)
    explained = {other for f in findings for other in (f.id, *_EXPLAINS.get(f.id, ()))}
    return findings + [finding for finding in general if finding.id not in explained]
