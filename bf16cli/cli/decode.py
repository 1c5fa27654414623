from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from bf16cli.analysis.scalars import Decoded, describe_bits
from bf16cli.cli.operands import LayoutOptions, answer, joined_fields, split_values
from bf16cli.cli.options import FloatDtype, grouped
from bf16cli.formats.elements import FLOAT_FORMATS, Format, choose_format
from bf16cli.formats.parsing import parse_bits
from bf16cli.formats.printing import exact

if TYPE_CHECKING:
    from bf16cli.render.screen import Screen

EXAMPLES = """\
bf16 decode 0x4049 bdcd
bf16 decode '0 10000000 1001001'
bf16 decode --decimal -16947
bf16 decode --dtype e4m3 7E"""

# Enough for every spelling of every 16-bit pattern that one dump is likely to use.
_REMEMBERED = 1 << 18


class _Lines(dict[str, str]):
    """The bare line of each word, worked out once: a dump repeats its patterns."""

    def __init__(self, fmt: Format, decimal: bool) -> None:
        self._fmt, self._decimal = fmt, decimal

    def __missing__(self, word: str) -> str:
        if len(self) > _REMEMBERED:
            self.clear()
        line = self[word] = (
            exact(self._fmt.value(parse_bits(word, self._fmt, self._decimal))) + "\n"
        )
        return line


@grouped
def command(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BITS]...", help="0x4049, 4049, binary or 16'h4049. Default: stdin."
        ),
    ] = None,
    *,
    dtype: FloatDtype = "bf16",
    decimal: Annotated[
        bool, typer.Option("--decimal", help="Digits are decimal, signed or not.")
    ] = False,
    layout: LayoutOptions,
) -> None:
    """Which number are these bits?"""
    fmt = choose_format(dtype, FLOAT_FORMATS)
    known = _Lines(fmt, decimal)

    def show(screen: "Screen", group: Sequence[Decoded]) -> None:
        from bf16cli.render.scalars import show_decoded

        show_decoded(screen, group, fmt)

    if words and " " not in (joined := joined_fields(" ".join(words), fmt)) and len(words) > 1:
        words = [joined]
    answer(
        context,
        words,
        layout,
        lambda text: split_values(joined_fields(text, fmt), are_numbers=False),
        lambda tokens: "".join(map(known.__getitem__, tokens)),
        lambda tokens: [describe_bits(t, parse_bits(t, fmt, decimal), fmt) for t in tokens],
        show,
    )
