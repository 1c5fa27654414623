"""The main flow of `diff`: from a way to record each side to the verdict."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from bf16cli.commands.diff import coverage, findings, unpaired
from bf16cli.commands.diff.gaps import (
    Measured,
    by_output,
    has_other_order,
    measure,
    noise_of,
    rms,
    swapped_with,
)
from bf16cli.commands.diff.matching.matcher import Matcher
from bf16cli.commands.diff.matching.parting import Parting
from bf16cli.commands.diff.pairing.calls import pair_calls
from bf16cli.commands.diff.pairing.paired import Pairing
from bf16cli.commands.diff.record import DiffRecord, Sides, Verdict
from bf16cli.commands.diff.recorded import Recording, Request
from bf16cli.errors import InputError
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter

Record = Callable[[Request], Recording]


def run_diff(record: Sides[Record], reporter: Reporter, has_plot: bool) -> DiffRecord:
    matcher = _matched(_recordings(record, "f32"), reporter)
    if matcher.may_be_the_error_of_f32():
        # If the second run fails, as when it has no room, the first one's verdict stands.
        with suppress(InputError):
            finer = _matched(_recordings(record, "f64"), reporter)
            if _gaps(finer) <= _gaps(matcher) and all(each.gap.agrees for each in finer.every):
                matcher = finer
    sides, pairing, every = matcher.sides, matcher.pairing, matcher.every

    _refuse_other_inputs(pairing, every)
    if (differing := next((each for each in every if not each.gap.agrees), None)) is not None:
        result = _differs(_outline(Verdict.DIFFERS, matcher, differing), matcher, differing)
    else:
        result = _agrees(matcher, max(every, key=lambda e: e.judged_error / e.allowed_error))
    found = [*result.findings, *coverage.gaps(sides, every), *coverage.missed(sides)]
    along = matcher.gaps_along(result.verdict is Verdict.DIFFERS) if has_plot else []
    return replace(result, findings=found, along=along)


def _recordings(record: Sides[Record], wide_dtype: str) -> Sides[Recording]:
    """B is told how A holds its weights and how much it errs, so that it can be run only once."""
    a = record.a(Request(is_reference=True, wide_dtype=wide_dtype))
    firsts = [next((o for o in call.outputs if not o.is_discrete), None) for call in a.calls]
    noise = rms([noise_of(output, a) for output in firsts if output])
    b = record.b(Request(False, a.storage, noise, a.dtype, a.noise_dtype, wide_dtype))
    if a.storage.needs_rounding_for(b.storage):
        # B has A's weights or inputs in a narrow format, so A's f32 run must start from those.
        del a
        a = record.a(Request(is_reference=True, other=b.storage, wide_dtype=wide_dtype))
    return Sides(a, b)


def _matched(sides: Sides[Recording], reporter: Reporter) -> Matcher:
    reporter.progress("matching tensors", 0, None)
    pairing = pair_calls(sides)
    matcher = Matcher(sides, pairing, _measure(sides, pairing))
    if matcher.excuses_a_rounded_table():
        return Matcher(sides, pairing, _measure(sides, pairing))
    return matcher


def _gaps(matcher: Matcher) -> int:
    return sum(each.is_coarse for each in matcher.every)


def _measure(sides: Sides[Recording], pairing: Pairing) -> list[Measured]:
    if not pairing.pairs:
        lacking = [side for side, each in coverage.named(sides) if not each.calls[-1].outputs]
        raise InputError(
            f"{' and '.join(lacking) or 'One side'} returned no tensor, array or number, so there"
            " is nothing to compare."
        )
    return measure(pairing.pairs, sides)


def _refuse_other_inputs(pairing: Pairing, every: list[Measured]) -> None:
    """Inputs may be spelled otherwise, but only floats that agree finely can show that they are."""
    has_fine_floats = any(not (each.is_coarse or each.gap.is_discrete) for each in every)
    if pairing.conflict and not (has_fine_floats and all(each.gap.agrees for each in every)):
        raise InputError(
            f"The inputs differ. {pairing.conflict} Give both scripts the same input, and seed it"
            " if it is random."
        )


def _outline(verdict: Verdict, matcher: Matcher, deciding: Measured) -> DiffRecord:
    a, b = matcher.sides.a, matcher.sides.b
    outputs = by_output(matcher.every, deciding)
    return DiffRecord(
        verdict=verdict,
        model=Sides(a.calls[deciding.pair.calls.a].model, b.calls[deciding.pair.calls.b].model),
        dtype=Sides(a.dtype, b.dtype),
        wide_dtype=a.wide_dtype,
        calls=Sides(len(a.calls), len(b.calls)),
        call=None if verdict is Verdict.ROUNDING else deciding.call_numbers,
        gap=outputs[0].gap,
        error=outputs[0].error,
        tolerance=max(each.could_miss for each in matcher.every),
        outputs=outputs,
        matched=matcher.matched(),
        findings=[],
    )


def _differs(outline: DiffRecord, matcher: Matcher, deciding: Measured) -> DiffRecord:
    parting, found = matcher.parting, []
    masks = list(coverage.unread_masks(matcher.sides.a, deciding))
    # Masked rows are often zeros, which cannot be matched, so the first op may be innocent.
    has_no_place = bool(masks) and not parting.weight and not matcher.parts_at_one_of(masks)
    if deciding.pair.rows is None:
        found.append(findings.other_shapes(deciding.pair))
    elif has_other_order(deciding):
        found.append(findings.other_order())
    elif other := swapped_with(deciding, matcher.every):
        found.append(findings.swapped_outputs(deciding.gap.name.b, other))
        has_no_place = True
    found += map(findings.unread_mask, masks)
    if has_no_place:
        parting = Parting(Sides(None, None), Sides(None, None))
    if matcher.pairing.is_shifted:
        found.append(findings.shifted_tokens())
    for side, recording in coverage.named(matcher.sides):
        if recording.first_draw:
            found.append(findings.random_draws(side, recording.first_draw.place))
    return replace(
        outline,
        last_agreeing=parting.last,
        first_differing=parting.first,
        weight=parting.weight,
        findings=[*parting.findings, *found],
    )


def _unseen_weight(matcher: Matcher) -> tuple[Sides[str | None], Finding] | None:
    """One that differs although the outputs agree. It must not be one that is only folded."""
    # f16 has no room for the smallest values of bf16, so a cast changes a few rows.
    formats = {matcher.sides.a.storage.dtype, matcher.sides.b.storage.dtype} - {None}
    if len(formats) < 2 and (changed := matcher.weights.b.changed()):
        names = Sides[str | None](changed[1], changed[0])
        return names, findings.changed_rows(names, changed[2])
    # A coarse agreement is no proof of a fold, unless a side is known to have rounded its weights.
    is_rounded = matcher.sides.a.rounded_table or matcher.sides.b.rounded_table
    is_coarse = any(each.is_coarse for each in matcher.every) and not is_rounded
    if is_coarse and (name := matcher.weights.b.namesake(matcher.weights.a)):
        names = Sides[str | None](name, name)
        return names, findings.lone_weight(names)
    return None


def _agrees(matcher: Matcher, deciding: Measured) -> DiffRecord:
    """The outputs agree in f32. A difference may still show elsewhere, and B may lose more."""
    sides, outline = matcher.sides, _outline(Verdict.ROUNDING, matcher, deciding)
    differs = replace(outline, verdict=Verdict.DIFFERS)
    if matcher.difference_before_a_gap is not None:
        parted = _differs(differs, matcher, deciding)
        return replace(parted, findings=[*parted.findings, findings.differs_before_a_gap()])
    if unseen := _unseen_weight(matcher):
        names, finding = unseen
        return replace(
            differs,
            last_agreeing=Sides(None, None),
            first_differing=matcher.places_of_weights(names),
            weight=names,
            findings=[finding],
        )
    if lacking := list(unpaired.differences(sides, matcher.pairing, outline.tolerance)):
        return replace(differs, findings=lacking)
    if places := matcher.difference_afterwards():
        return replace(differs, first_differing=places, findings=[findings.differs_afterwards()])
    found = [*coverage.remarks(sides, matcher.every), *coverage.left_out(sides, matcher.pairing)]
    lone = Sides(matcher.weights.a.lone_parameters(), matcher.weights.b.lone_parameters())
    if lone.a and lone.b:
        found.append(findings.unmatched_weights(lone))
    if not deciding.is_less_precise:
        unpaired.refuse_what_cannot_be_compared(sides, matcher.pairing)
        unpaired.refuse_overflows(matcher.every)
        return replace(outline, findings=found)
    last, first = matcher.first_loss(deciding)
    blame = sides.b.blame
    return replace(
        _outline(Verdict.LESS_PRECISE, matcher, deciding),
        last_agreeing=last,
        first_differing=Sides(first.a, blame.place if blame else first.b),
        why=blame.why if blame else None,
        remedy=blame.remedy if blame else None,
        findings=found,
    )
