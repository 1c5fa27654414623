"""What the screens of single numbers share."""

from rich.text import Text

from bf16cli.formats.elements import FloatFormat
from bf16cli.formats.printing import brief
from bf16cli.report.screen import NOTICE, Screen, styled

_FIELD_STYLES = ("red", "green", "bright_blue")


def bit_fields(bits: int, fmt: FloatFormat) -> Text:
    widths = (int(fmt.is_signed), fmt.exponent_bits, fmt.fraction_bits)
    parts = zip(fmt.fields(bits), widths, _FIELD_STYLES, strict=True)
    fields = [Text(f"{value:0{width}b}", style) for value, width, style in parts if width]
    return Text(" ").join(fields)


def note_double_rounding(
    screen: Screen, once: str, via_f32: str, fmt: FloatFormat, name: str = "it"
) -> None:
    if once != via_f32:
        first, second = (
            f"{bits} ({brief(fmt.value(int(bits, 16)), 9)})" for bits in (once, via_f32)
        )
        screen.paragraph(
            f"Rounded once, {name} is {first}; via f32, as in PyTorch and MindSpore,"
            f" it is {second}.",
            styled("! ", NOTICE),
        )
