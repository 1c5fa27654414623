"""The commands for single numbers: `encode`, `decode`, `round` and `limits`."""

from functools import partial
from typing import Annotated, Unpack

from typer import Argument, Context, Option

import bf16cli
from bf16cli.cli.command import AsJson
from bf16cli.cli.streaming import (
    choose_form,
    joined_fields,
    print_numbers,
    refuse_offsets,
    split_values,
    stream,
)
from bf16cli.cli.terminal import show
from bf16cli.commands.scalar.options import DecodeKeywords, EncodeKeywords
from bf16cli.formats.elements import FLOAT_FORMATS
from bf16cli.options.keywords import format_names

Table = Annotated[bool, Option("--table", help="Show the details, even in a pipe.")]
Plain = Annotated[bool, Option("--plain", help="One bare result a line, even on a terminal.")]

_VALUES = "3.14, 1/3, 0x1.8p3, inf or nan."
_FORMATS = [*(fmt.name for fmt in FLOAT_FORMATS), "all"]


def encode(
    context: Context,
    values: Annotated[
        list[str] | None, Argument(metavar="[VALUE]...", help=f"{_VALUES} Default: stdin.")
    ] = None,
    table: Table = False,
    plain: Plain = False,
    as_json: AsJson = False,
    **options: Unpack[EncodeKeywords],
) -> None:
    """Which bits does this number get, and how far off is it?

    Examples:
      bf16 encode 3.14 -1e-3 1/3
      bf16 encode 0.999 --rounding truncate
      bf16 encode --from-bits f32 0x4048F5C3
      bf16 encode --dtype mxfp4 0.02 -0.3 1.1 7
      bf16 encode < values.txt
    """
    from bf16cli.commands.scalar.api import Encoder

    split = partial(split_values, are_numbers=not options["from_bits"])
    encoder = Encoder(options)
    is_scaled = encoder.scaled is not None
    # Bare bits would say nothing without their scale, so a pipe gets the table too.
    table = table or (is_scaled and not plain and not as_json)
    stream(context, values, split, encoder, choose_form(table, plain, as_json), at_once=is_scaled)


def decode(
    context: Context,
    words: Annotated[
        list[str] | None,
        Argument(metavar="[BITS]...", help="0x4049, 4049, binary or 16'h4049. Default: stdin."),
    ] = None,
    table: Table = False,
    plain: Plain = False,
    as_json: AsJson = False,
    **options: Unpack[DecodeKeywords],
) -> None:
    """Which number are these bits?

    Examples:
      bf16 decode 0x4049 bdcd
      bf16 decode '0 10000000 1001001'
      bf16 decode --decimal -16947
      bf16 decode --dtype e4m3 7E
    """
    from bf16cli.commands.scalar.api import Decoder

    decoder = Decoder(options)

    def split(text: str) -> list[str]:
        refuse_offsets(text)
        return split_values(joined_fields(text, decoder.fmt), are_numbers=False)

    # The fields of one pattern may come as several operands: decode 0 10000000 1001001.
    if words and len(words) > 1:
        pattern = joined_fields(" ".join(words), decoder.fmt)
        words = words if " " in pattern else [pattern]
    stream(context, words, split, decoder, choose_form(table, plain, as_json))


def explain_rounding(
    values: Annotated[list[str], Argument(metavar="VALUE...", help=_VALUES)],
    as_json: AsJson = False,
    **options: Unpack[EncodeKeywords],
) -> None:
    """Why did it round that way? It shows the bits at each step.

    Examples:
      bf16 round 3.14
      bf16 round 2.0078125001
      bf16 round --from-bits f32 0x7F800100
      bf16 round 0.1 --dtype e4m3 --rounding stochastic
    """
    print_numbers([bf16cli.round(*values, **options)], as_json)


def limits(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[FORMAT]...", help="The same as --dtype.", autocompletion=lambda: _FORMATS
        ),
    ] = None,
    dtype: Annotated[
        list[str] | None,
        Option(
            metavar="FORMAT",
            help=f"One or more of {format_names(FLOAT_FORMATS)}, or all. Default: bf16.",
            autocompletion=lambda: _FORMATS,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """What can the format hold?

    Examples:
      bf16 limits
      bf16 limits --dtype bf16,f16
      bf16 limits --dtype all --json
    """
    show(bf16cli.limits(*(dtype or ()), *(names or ())), as_json)
