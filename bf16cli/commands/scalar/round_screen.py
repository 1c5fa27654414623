"""The screen of `round`: the steps in aligned binary, and one sentence of why."""

import math

from rich.text import Text

from bf16cli.commands.scalar.bit_fields import bit_fields, note_double_rounding
from bf16cli.commands.scalar.record import Rounded
from bf16cli.formats.elements import BF16, F32, FloatFormat
from bf16cli.formats.printing import brief, rough
from bf16cli.formats.rounding import Mode
from bf16cli.report.screen import ACCENT, FAINT, Cell, Screen, styled
from bf16cli.text import percent

# The characters that the kept half takes, and both halves, with the spaces between the fields.
_KEPT_WIDTH, _WORD_WIDTH = 18, 36
_MODE_RULES = {
    Mode.TRUNCATE: "truncation drops it",
    Mode.UP: "this mode rounds toward +inf",
    Mode.DOWN: "this mode rounds toward -inf",
    Mode.STOCHASTIC: "that is the chance of rounding away from zero",
}


def _why(record: Rounded, fmt: FloatFormat, mode: Mode) -> str:
    fixed = {
        "exact": f"The value is exact in {fmt.name}: nothing is dropped.",
        "nan": "NaN is tested first and stays NaN. Adding the bias could turn it into inf or -0.",
        "infinity": f"An infinity becomes {brief(record.value)} in {fmt.name}, in every mode.",
        "below-range": f"{fmt.name} has no sign and no zero: it begins at {brief(fmt.min_normal)},"
        f" and this value becomes {brief(record.value)}.",
        "flushed": f"The value is under {brief(fmt.min_normal)}, and `ftz` flushes it to zero.",
        "overflow": f"Overflow: {fmt.name} ends at {brief(fmt.max_value)},"
        f" and this mode gives {brief(record.value)}.",
    }
    if record.reason in fixed:
        return fixed[record.reason]
    share = record.dropped or 0
    # Near a tie or a whole ULP, four digits would hide which side the value is on.
    digits = 4 if abs(share - round(2 * share) / 2) > 0.001 or share < 0.25 else 12
    dropped = f"The dropped part is {brief(share, digits)} of a ULP"
    if mode in _MODE_RULES:
        return f"{dropped}, and {_MODE_RULES[mode]}."
    if record.reason == "tie":
        target = "to the even neighbour" if mode is Mode.NEAREST_EVEN else "away from zero"
        if mode is Mode.NEAREST_EVEN and not fmt.fraction_bits and record.value:
            target = "away from zero, as there is no fraction bit to make even"
        return f"The dropped part is exactly half a ULP: a tie, which goes {target}."
    side, effect = ("below", "stay") if record.reason == "below-half" else ("above", "go up by one")
    return f"{dropped}, {side} half, so the kept bits {effect}."


def _halves(word: int) -> Text:
    return Text.assemble(bit_fields(word >> 16, BF16), "  ", (f"{word & 0xFFFF:016b}", ACCENT))


def _bias_steps(record: Rounded, bias: str, total: str) -> list[tuple[Cell, ...]]:
    word, added = int(record.f32_bits, 16), int(total, 16)
    kept, carry = added >> 16, (added >> 16) - (word >> 16)
    has_lsb = record.lsb is not None
    lsb_row = ("lsb", str(record.lsb).rjust(_KEPT_WIDTH), "", "lowest kept bit")
    bias_bits = styled(f"{int(bias, 16):016b}".rjust(_WORD_WIDTH), ACCENT)
    return [
        ("", styled("kept half".ljust(_KEPT_WIDTH) + "  dropped half", FAINT), "", ""),
        ("f32", _halves(word), record.f32_bits, ""),
        *([lsb_row] if has_lsb else []),
        ("+ bias", bias_bits, bias, "0x7FFF + lsb" if has_lsb else ""),
        ("= sum", _halves(added), total, f"carry {carry}"),
        (">> 16", bit_fields(kept, BF16), BF16.hex(kept), brief(BF16.value(kept), 9)),
    ]


def show_rounding(screen: Screen, record: Rounded, fmt: FloatFormat) -> None:
    mode = Mode(record.mode)
    is_out_of_range = record.reason == "below-range" and math.isnan(record.value)
    moved = "" if record.direction == "exact" else f"rounded {record.direction}"
    screen.title(
        f"{record.input} → {record.bits} = {brief(record.value, 12)}",
        f"{fmt.name}, {mode.value}",
        "out of range" if is_out_of_range else moved,
    )
    screen.paragraph(_why(record, fmt, mode))
    note_double_rounding(screen, record.once_bits, record.via_f32_bits, fmt)
    if record.once_bits != record.via_f32_bits and record.f32_loss:
        in_f32 = F32.value(int(record.f32_bits, 16))
        screen.paragraph(
            f"f32 holds {in_f32!r}, and so loses the last {rough(record.f32_loss)} of it.", "  "
        )
    screen.gap()
    rows: list[tuple[Cell, ...]] = [
        ("f32", bit_fields(int(record.f32_bits, 16), F32), record.f32_bits, "")
    ]
    if record.bias and record.sum:
        rows = _bias_steps(record, record.bias, record.sum)
    # The bias is added to the f32 bits, so its sum can differ from the result of one rounding.
    if len(rows) == 1 or rows[-1][2] != record.bits:
        rows.append(
            ("result", bit_fields(int(record.bits, 16), fmt), record.bits, brief(record.value, 9))
        )
    screen.table((), rows, "l")
    screen.gap()
    if record.below and record.above and record.probabilities and record.below != record.above:
        outcomes = [(name, o.bits, brief(o.value, 9), "") for name, o in record.modes.items()]
        for side, outcome in (("below", record.below), ("above", record.above)):
            chance = f"probability {percent(record.probabilities[side])}"
            outcomes.append((Mode.STOCHASTIC.value, outcome.bits, brief(outcome.value, 9), chance))
        screen.table((), outcomes, "l")
        screen.gap()
