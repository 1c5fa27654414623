"""Findings that name a step of a formula."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bf16cli.commands.op.findings.ranges import has_less_range
from bf16cli.formats.arrays import round_array
from bf16cli.formats.encoding import same_values
from bf16cli.formats.printing import brief
from bf16cli.ops.expression import walk
from bf16cli.ops.op import Compute
from bf16cli.reference.formula.bound_call import BoundCall
from bf16cli.report.records import Finding, Steps
from bf16cli.stats.sums import how_many
from bf16cli.stats.workers import Workers
from bf16cli.tensors.tensor import Span
from bf16cli.text import counted, joined

# A known trap is a finding once it costs this many epsilons.
_TRAP_EPSILONS = 2


class _MarkFinding(NamedTuple):
    # The share of the elements from which a step's mark is a finding.
    min_share: float
    what: str
    remedy: str


_MARK_FINDINGS = {
    "cancellation": _MarkFinding(
        0.05,
        "cancels{where}: its operands are nearly equal, so their rounding errors take over",
        "Keep it and its operands in f32{from_inputs}.",
    ),
    "absorption": _MarkFinding(
        0.1,
        "is absorbed{where}: no value changes{there}, as the change is under half the spacing",
        "Keep the larger operand and the result in f32{or_at_random}.",
    ),
    "overflow": _MarkFinding(0, "overflows{where}", "Scale it down{or_widen}."),
    "infinity": _MarkFinding(
        0,
        "has a pole{where}, since rounding took an operand to 0 or to the end of its domain",
        "Keep that operand in f32, or raise the epsilon that guards it.",
    ),
    "underflow": _MarkFinding(
        0, "underflows to 0{where}", "If that matters, scale it up{or_widen}."
    ),
    "f64-overflow": _MarkFinding(
        0,
        "overflows even in f64{where}, so the reference itself may be wrong",
        "Rewrite the formula so that it stays in range, as by subtracting the maximum.",
    ),
    "f64-cancellation": _MarkFinding(
        0,
        "cancels even in f64{where}, so the reference itself may be wrong",
        "Rewrite the formula without this difference.",
    ),
}
# The general findings that say no more than one of these does.
_EXPLAINS = {
    "known-trap": ("cancellation", "input-rounding"),
    "cancellation": ("input-rounding",),
    "infinity": ("overflow", "new-nan"),
    "overflow": ("new-nan", "cancellation"),
    "underflow": ("cancellation",),
}


def _kept_whole(followed: Steps, bound_call: BoundCall) -> str:
    """How to write the inputs that their cast changes, if it changes any."""
    names = [
        s.expression for s in followed.operands or () if s.expression in bound_call.loop.tensors
    ]
    return f"write {joined([f'f32({name}) for {name}' for name in names])}" if names else ""


def _cast_before_f32(followed: Steps, bound_call: BoundCall) -> Iterator[Finding]:
    """An f32(...) part that errs though it adds no error of its own."""
    formula = bound_call.call.formula
    parts = {formula.spell(node) for node in walk(formula.root) if node.function == "f32"}
    blamed = next((s for s in followed.steps or () if s.expression == followed.blame), None)
    if not blamed or blamed.expression not in parts or blamed.marks:
        return
    is_inherited = blamed.rel_error_max >= _TRAP_EPSILONS * bound_call.fmt.epsilon
    if is_inherited and blamed.added_ulp < 1 and (whole := _kept_whole(followed, bound_call)):
        message = (
            f"The inputs are cast to {bound_call.fmt.name} before f32(...) sees them, and"
            f" the formula magnifies that. To keep them whole, {whole}."
        )
        yield Finding("input-rounding", bound_call.loop.count, message)


def _step_findings(followed: Steps, bound_call: BoundCall) -> Iterator[Finding]:
    total, cured = bound_call.loop.count, set()
    or_widen = (
        ", or keep it in f32" if has_less_range(bound_call.fmt) else ": f32 has the same range"
    )
    whole = _kept_whole(followed, bound_call)
    remedies = {
        "or_widen": or_widen,
        "or_at_random": "" if bound_call.method.rounding.is_random else ", or round stochastically",
        "from_inputs": f", from the inputs on: {whole}" if whole else "",
    }
    steps = sorted(
        [*(followed.steps or ()), *(followed.operands or ())], key=lambda step: -step.blame
    )
    for mark, (min_share, what, remedy) in _MARK_FINDINGS.items():
        step = next((s for s in steps if s.marks.get(mark, 0) >= max(1, min_share * total)), None)
        if step:
            count = step.marks[mark]
            share = "all" if count == total else f"{count:,} of"
            where = f" in {share} {total:,} elements" if total > 1 else ""
            effect = what.format(where=where, there="" if count == total else " there")
            advice = f"Write it as {step.cure}." if step.cure else remedy.format(**remedies)
            if step.cure and mark == "infinity":
                # No other form helps where the input itself is cast to the pole.
                advice += " If the pole remains, keep the input in f32."
            cured.add(step.expression)
            yield Finding(mark, count, f"{step.expression} {effect}. {advice}")
    for step in steps:
        is_harmful = step.rel_error_max >= _TRAP_EPSILONS * bound_call.fmt.epsilon
        if step.cure and is_harmful and step.expression not in cured:
            message = f"{step.expression} is a known trap. Write it as {step.cure}."
            yield Finding("known-trap", 1, message)


def _rounded_factors(bound_call: BoundCall, workers: Workers) -> Iterator[Finding]:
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
            "rounded-literal",
            count,
            f"The literal {brief(value, 9)} is rounded to {brief(cast, 9)}, as in MindSpore."
            " PyTorch keeps a scalar factor or divisor in f32, which changes"
            f" {counted(count, 'result')}. For that, write {wrapped}.",
        )


def findings_of_formula(
    followed: Steps, general: list[Finding], bound_call: BoundCall, workers: Workers
) -> list[Finding]:
    """Its own, and then those of the `general` ones that they leave unexplained."""
    findings = [*_step_findings(followed, bound_call), *_cast_before_f32(followed, bound_call)]
    if bound_call.method.compute is Compute.STEPWISE:
        findings += _rounded_factors(bound_call, workers)
    explained = {other for f in findings for other in (f.id, *_EXPLAINS.get(f.id, ()))}
    return findings + [finding for finding in general if finding.id not in explained]
