from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from bf16cli.analysis.scalars import Rounded, explain_rounding
from bf16cli.cli.operands import FromBits, number_reader, print_records
from bf16cli.cli.options import AsJson, FloatDtype, RoundingOptions, grouped
from bf16cli.formats.elements import F32, FLOAT_FORMATS, choose_format, find_format
from bf16cli.formats.parsing import parse_bits

if TYPE_CHECKING:
    from bf16cli.render.screen import Screen

EXAMPLES = """\
bf16 round 3.14
bf16 round 2.0078125001
bf16 round --from-bits f32 0x7F800100
bf16 round 0.1 --dtype e4m3 --rounding stochastic"""


@grouped
def command(
    values: Annotated[
        list[str], Argument(metavar="VALUE...", help="3.14, 1/3, 0x1.8p3, inf or nan.")
    ],
    *,
    dtype: FloatDtype = "bf16",
    from_bits: FromBits = None,
    as_json: AsJson = False,
    rounding: RoundingOptions,
) -> None:
    """Why did it round that way? The bias, step by step."""
    fmt, mode, read = (
        choose_format(dtype, FLOAT_FORMATS),
        rounding.settled(),
        number_reader(from_bits),
    )
    is_f32_bits = find_format(from_bits or "") is F32
    records = [
        explain_rounding(
            text, read(text), fmt, mode, n, parse_bits(text, F32) if is_f32_bits else None
        )
        for n, text in enumerate(values)
    ]

    def show(screen: "Screen", group: Sequence[Rounded]) -> None:
        from bf16cli.render.rounding import show_rounding

        for record in group:
            show_rounding(screen, record, fmt, mode.mode)

    print_records([records], as_json, show)
