"""The findings of `diff`: what it knows of a cause, and what a verdict does not cover."""

from collections.abc import Sequence

from bf16cli.commands.diff.pairing.paired import Pair
from bf16cli.commands.diff.record import Place, Sides
from bf16cli.commands.diff.recorded import Recording
from bf16cli.commands.diff.wording import gap_text, module_text, place_text
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, listed, shape_text

# --- Causes ---


def lone_weight(names: Sides[str | None]) -> Finding:
    if names.a and names.b:
        message = f"B's {names.b} does not have the values of A's {names.a}."
    elif names.b:
        message = f"B's {names.b} has values that no weight of A has."
    else:
        message = f"A's {names.a} has values that no weight of B has."
    return Finding(Id.WEIGHT_DIFFERS, 1, message)


def misplaced_weight(name: str, equal: str, wanted: str) -> Finding:
    message = f"B's {name} has the values of A's {equal}, where A uses {wanted}."
    return Finding(Id.WEIGHT_DIFFERS, 1, message)


def rearranged_weight(names: Sides[str | None]) -> Finding:
    message = f"B's {names.b} has the values of A's {names.a}, but in another order."
    return Finding(Id.WEIGHT_DIFFERS, 1, message)


def turned_weight(names: Sides[str | None]) -> Finding:
    message = f"As B uses it, {names.b} is the transpose of A's {names.a}."
    return Finding(Id.WEIGHT_DIFFERS, 1, message)


def changed_rows(names: Sides[str | None], count: int) -> Finding:
    message = (
        f"B's {names.b} differs from A's {names.a} in {counted(count, 'row')}. These inputs do not"
        " show that in the outputs, but others may."
    )
    return Finding(Id.WEIGHT_DIFFERS, count, message)


def lone_table(table: Place, use: Place) -> Finding:
    message = (
        f"What {module_text(table.module)} computes does not depend on the input, and is not what A"
        f" has. The gap shows where it is used, in {place_text(use)}."
    )
    return Finding(Id.TABLE_DIFFERS, 1, message)


def missing_step(step: Place, after: Place) -> Finding:
    message = (
        f"B seems to lack a step in or after {module_text(after.module)}: A has {place_text(step)}."
    )
    return Finding(Id.MISSING_STEP, 1, message)


def other_order() -> Finding:
    message = "B's output has the values of A's, but in another order."
    return Finding(Id.LAYOUT, 1, message)


def other_shapes(pair: Pair) -> Finding:
    a, b = pair.outputs.a, pair.outputs.b
    message = (
        f"For the same input, A's {a.name} is {shape_text(a.wide.shape)} and B's {b.name} is"
        f" {shape_text(b.wide.shape)}."
    )
    return Finding(Id.LAYOUT, 1, message)


def lone_outputs(names: Sides[Sequence[str]]) -> Finding:
    parts = [
        f"{other} returns nothing like {side}'s {listed(lone)}."
        for side, other, lone in (("A", "B", names.a), ("B", "A", names.b))
        if lone
    ]
    message = " ".join([*parts, "If that is meant, return only what both have."])
    return Finding(Id.LAYOUT, len(names.a) + len(names.b), message)


def overwritten_inputs(names: Sequence[str]) -> Finding:
    message = f"After the call, B's argument {listed(names)} has other values than A's."
    return Finding(Id.INPUT_MODIFIED, len(names), message)


def swapped_outputs(name: str, other: str) -> Finding:
    return Finding(Id.LAYOUT, 1, f"B's {name} has the values of A's {other}.")


def other_distributions(classes: Sides[list[str]]) -> Finding:
    message = f"A's distribution is {listed(classes.a)}, and B's is {listed(classes.b)}."
    return Finding(Id.LAYOUT, 1, message)


def differs_before_a_gap() -> Finding:
    message = "The outputs are within the coarse limit, but the sides differ where both are in f32."
    return Finding(Id.GAP, 1, message)


def differs_afterwards() -> Finding:
    message = "The models' outputs agree. What the scripts then compute from them does not."
    return Finding(Id.AFTER_THE_MODEL, 1, message)


def unread_mask(name: str) -> Finding:
    advice = "If they are padding, pass that as attention_mask or padding_mask."
    if name.rpartition(".")[2] in ("attention_mask", "padding_mask", "key_padding_mask"):
        advice = "It is not sure that they are padding. If they are, zero them on both sides."
    message = f"The outputs differ only in rows for which {name} has one value. {advice}"
    return Finding(Id.MASK, 1, message)


def shifted_tokens() -> Finding:
    message = (
        "One side's input has other tokens before the common ones, and no mask hides them. They"
        " were taken for padding or for packed sequences. If they are neither, the inputs differ."
    )
    return Finding(Id.MASK, 1, message)


def random_draws(side: str, place: Place) -> Finding:
    message = (
        f"{side} draws random numbers, first in {place_text(place)}. Unless both sides draw the"
        " same ones, call model.eval(), or pass the noise in."
    )
    return Finding(Id.VARYING_OUTPUT, 1, message)


# --- What a verdict rests on ---


def permuted_axes(pair: Pair) -> Finding:
    a, b = pair.outputs.a, pair.outputs.b
    message = (
        f"B's {b.name} is {shape_text(b.wide.shape)}. Its axes were put in the order of A's"
        f" {shape_text(a.wide.shape)}."
    )
    return Finding(Id.LAYOUT, 1, message)


def other_bans(name: str) -> Finding:
    message = (
        f"Both sides fill the same places of {name} with a very low value, but not with the same"
        " one. Those places were taken as equal."
    )
    return Finding(Id.MASK, 1, message)


def invalid_padding(name: str) -> Finding:
    message = (
        f"B's {name} has a NaN or inf in rows that were not compared, and A's has none. Multiplying"
        " by a mask will not remove it."
    )
    return Finding(Id.MASK, 1, message)


def _could_miss(limit: float) -> str:
    return f"a bug that moves each row of the output by under {gap_text(limit)} could be missed."


def opaque_kernels(side: str, places: Sequence[Place], limit: float, is_coarse: bool) -> Finding:
    subject = f"In {side}, {place_text(places[0])}"
    others = f" Nor can {counted(len(places) - 1, 'other')}." if len(places) > 1 else ""
    if is_coarse:
        message = (
            f"{subject} cannot be run in f32.{others} From there on rounding hides more:"
            f" {_could_miss(limit)} Test the kernel alone with bf16cli.match."
        )
    else:
        message = (
            f"{subject} cannot be seen into.{others} It ran in f32, so only {_could_miss(limit)}"
        )
    return Finding(Id.GAP, len(places), message)


def no_shadows(side: str, calls: Sequence[int], reason: str, limit: float) -> Finding:
    message = (
        f"{side}'s {_calls_text(calls)} could not be run in f32 ({reason}). Only the outputs as"
        f" they ran were compared, so {_could_miss(limit)}"
    )
    return Finding(Id.GAP, len(calls), message)


def other_code(side: str, fused_module: str | None, limit: float) -> Finding:
    code = "compiled or fused code"
    if fused_module is not None:
        code = "PyTorch's fused attention"
        code += f" in {module_text(fused_module)}" if fused_module else ""
    message = (
        f"{side} runs {code}, and the f32 run follows its plain ops. In that code itself,"
        f" {_could_miss(limit)}"
    )
    return Finding(Id.GAP, 1, message)


def coarse_output(limit: float) -> Finding:
    message = f"An output or a cache left PyTorch in its narrow format, so {_could_miss(limit)}"
    return Finding(Id.GAP, 1, message)


def rounded_table(side: str, name: str, limit: float) -> Finding:
    message = (
        f"Only {side} has rounded {name}, and the f32 values are gone. From there on,"
        f" {_could_miss(limit)} For a finer test, give both sides the same values."
    )
    return Finding(Id.ROUNDED_BUFFER, 1, message)


def flipped_decisions(side: str, recording: Recording) -> Finding:
    worst = max(recording.flips, key=recording.flips.__getitem__)
    count = sum(recording.flips.values())
    message = (
        f"In {side}, {counted(count, 'decision goes', 'decisions go')} another way in"
        f" {recording.dtype} than in f32, most of all in {place_text(worst.place)}. For the"
        " verdict, f32 decided."
    )
    return Finding(Id.FLIPPED_DECISION, count, message)


def only_discrete() -> Finding:
    message = "The outputs are integers or text, so a bug that changes none of them is missed."
    return Finding(Id.WEAK_TEST, 1, message + " Return the floats that they come from.")


def constant_outputs() -> Finding:
    message = "Each compared output has one value throughout, which shows little."
    return Finding(Id.WEAK_TEST, 1, message)


# --- What was not compared ---


def _calls_text(calls: Sequence[int]) -> str:
    return f"call{'s' * (len(calls) > 1)} {listed([f'{call + 1:,}' for call in calls], 4)}"


def lone_calls(side: str, calls: Sequence[int]) -> str:
    return f"{side}'s {_calls_text(calls)}"


def not_compared(lone: Sequence[str], masked: Sequence[str], parted_after: int | None) -> Finding:
    parts = (
        [f"Not compared, as the other side has nothing like it: {listed(lone)}."] if lone else []
    )
    if masked:
        parts.append(f"Not compared, as a mask calls it padding: {listed(masked)}.")
    if parted_after is not None:
        parts.append(
            f"After {counted(parted_after, 'token')} a near tie or sampling makes the scripts go on"
            " with different ones. Give both the same text to compare all of it."
        )
    return Finding(Id.NOT_EXAMINED, len(lone) + len(masked), " ".join(parts))


def code_afterwards(places: Sequence[tuple[str, Place]]) -> Finding:
    starts = " and ".join(f"{place_text(place)} in {side}" for side, place in places)
    message = (
        f"The verdict does not cover what a script computes from the outputs, from {starts} on."
        " To compare that, move it into the model."
    )
    return Finding(Id.NOT_EXAMINED, len(places), message)


def unused_caches(names: Sequence[str]) -> Finding:
    message = f"Not compared, as no later call reads the cache: {listed(names)}."
    return Finding(Id.NOT_EXAMINED, len(names), message)


def unmatched_weights(names: Sides[Sequence[str]]) -> Finding:
    message = (
        f"Some weights have no equal on the other side: A's {listed(names.a, 2)}, and B's"
        f" {listed(names.b, 2)}. They are folded otherwise, or differ too little to show"
        " with these inputs."
    )
    return Finding(Id.NOT_EXAMINED, len(names.a) + len(names.b), message)


def missed(side: str, message: str) -> Finding:
    return Finding(Id.NOT_EXAMINED, 1, f"{side}: {message}")
