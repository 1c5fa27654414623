from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from bf16cli.analysis.scalars import Encoded, describe_number
from bf16cli.cli.operands import FromBits, LayoutOptions, answer, number_reader, split_values
from bf16cli.cli.options import FloatDtype, RoundingOptions, grouped
from bf16cli.formats.elements import FLOAT_FORMATS, choose_format
from bf16cli.formats.scalar import encode

if TYPE_CHECKING:
    from bf16cli.render.screen import Screen

EXAMPLES = """\
bf16 encode 3.14 -1e-3 1/3
bf16 encode 0.999 --rounding truncate
bf16 encode --from-bits f32 0x4048F5C3
bf16 encode < values.txt"""

# From this many values in one block, loading NumPy pays.
_BULK = 2000


@grouped
def command(
    context: typer.Context,
    values: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[VALUE]...", help="3.14, 1/3, 0x1.8p3, inf or nan. Default: stdin."
        ),
    ] = None,
    *,
    dtype: FloatDtype = "bf16",
    from_bits: FromBits = None,
    layout: LayoutOptions,
    rounding: RoundingOptions,
) -> None:
    """Which bits does this number get, and how far off is it?"""
    fmt, mode, read = (
        choose_format(dtype, FLOAT_FORMATS),
        rounding.settled(),
        number_reader(from_bits),
    )
    done = 0

    def lines(tokens: list[str]) -> str:
        nonlocal done
        text = None
        if len(tokens) >= _BULK and from_bits is None:
            from bf16cli.analysis.bulk import encode_lines

            with suppress(ValueError):
                text = encode_lines(tokens, fmt, mode, done)
        text = text or "".join(
            f"{fmt.hex(encode(read(t), fmt, mode, n))}\n" for n, t in enumerate(tokens, done)
        )
        done += len(tokens)
        return text

    def records(tokens: list[str]) -> list[Encoded]:
        nonlocal done
        described = [describe_number(t, read(t), fmt, mode, n) for n, t in enumerate(tokens, done)]
        done += len(tokens)
        return described

    def show(screen: "Screen", group: Sequence[Encoded]) -> None:
        from bf16cli.render.scalars import show_encoded

        show_encoded(screen, group, fmt)

    answer(
        context,
        values,
        layout,
        lambda text: split_values(text, from_bits is None),
        lines,
        records,
        show,
    )
