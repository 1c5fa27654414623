"""The operands of the scalar commands: from the command line, or from stdin as it arrives."""

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast

import typer
from typer import Option

from bf16cli.cli.options import AsJson
from bf16cli.errors import InputError
from bf16cli.formats.elements import FLOAT_FORMATS, Format, choose_format
from bf16cli.formats.parsing import MAX_NUMBER_LENGTH, parse_bits, parse_number
from bf16cli.formats.scalar import Number
from bf16cli.render.json import to_json
from bf16cli.text import quoted

if TYPE_CHECKING:
    from bf16cli.render.screen import Screen

_BLOCK = 1 << 20
_ONE_COMMA = re.compile(
    r"(?<!\S)[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?(?!\S)|(?<!\S)-?[0-9]{1,3}(?:,[0-9]{3})+\.[0-9]+(?!\S)"
)

Record = TypeVar("Record")
Result = TypeVar("Result")
FromBits = Annotated[
    str | None,
    Option(metavar="f32|bf16|f16|e4m3|e5m2", help="The operands are bit patterns of this format."),
]


@dataclass(frozen=True)
class LayoutOptions:
    table: Annotated[bool, Option("--table", help="Show the details, even in a pipe.")] = False
    plain: Annotated[
        bool, Option("--plain", help="One bare result a line, even on a terminal.")
    ] = False
    as_json: AsJson = False

    @property
    def is_bare(self) -> bool:
        if self.table + self.plain + self.as_json > 1:
            raise InputError("Choose one of --table, --plain and --json.")
        return self.plain or not (self.table or self.as_json or sys.stdout.isatty())


def number_reader(from_bits: str | None) -> Callable[[str], Number]:
    if from_bits is None:
        return parse_number
    source = choose_format(from_bits, FLOAT_FORMATS)
    return lambda text: Number.of(source.value(parse_bits(text, source)))


def split_values(text: str, are_numbers: bool) -> list[str]:
    """Values apart by blanks, commas or semicolons; # begins a comment."""
    if "#" in text:
        text = re.sub(r"(?<!\S)#.*", "", text)
    if "," in text and are_numbers and (doubtful := _ONE_COMMA.search(text)):
        raise InputError(
            f"{quoted(doubtful[0])} is ambiguous: one number or two? Use a decimal point,"
            " and put a space between values."
        )
    for mark in ',;[]"':
        text = text.replace(mark, " ")
    return text.split()


def joined_fields(text: str, fmt: Format) -> str:
    """Joins binary digits that are grouped as sign, exponent and fraction, or as bytes."""
    if " " not in text:
        return text
    fields = rf"[01] [01]{{{fmt.exponent_bits}}} [01]{{{fmt.fraction_bits}}}"
    octets = " ".join(["[01]{8}"] * (fmt.width // 8))
    return re.sub(
        rf"(?<!\S)({fields}|{octets})(?!\S)", lambda found: found[0].replace(" ", ""), text
    )


def stdin_blocks(context: typer.Context) -> Iterator[str]:
    """What has arrived, up to its last line end, so that a slow producer is answered at once."""
    if sys.stdin.isatty():
        print(context.get_help())
        raise typer.Exit
    read = cast(Any, sys.stdin.buffer).read1
    data = read(_BLOCK)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(errors="replace")
    rest = ""
    while data:
        text = rest + decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if not end and len(text) > _BLOCK:
            end = max(map(text.rfind, " \t,;")) + 1
            if len(text) - end > MAX_NUMBER_LENGTH:
                raise InputError(f"stdin: {quoted(text[end:])} is too long to be a value.")
        yield text[:end]
        rest, data = text[end:], read(_BLOCK)
    yield rest + decoder.decode(b"", final=True)


def streamed(blocks: Iterable[str], convert: Callable[[str], Record]) -> Iterator[Record]:
    """Converts block by block. A faulty one is redone by lines, to find the fault."""
    line = 1
    for block in blocks:
        try:
            yield convert(block)
        except InputError:
            for number, text in enumerate(block.split("\n"), line):
                try:
                    yield convert(text)
                except InputError as error:
                    raise InputError(f"stdin, line {number}: {error}") from None
        line += block.count("\n")


def print_records(
    groups: Iterable[Sequence[Record]],
    as_json: bool,
    show: Callable[["Screen", Sequence[Record]], None],
) -> None:
    if as_json:
        opening = "["
        for record in (record for group in groups for record in group):
            print(f"{opening}\n  {to_json(record, indent=None)}", end="")
            opening = ","
        print("[]" if opening == "[" else "\n]")
        return
    from bf16cli.render.screen import Screen

    screen = Screen()
    for group in filter(None, groups):
        show(screen, group)
        screen.show()


def answer(
    context: typer.Context,
    operands: list[str] | None,
    layout: LayoutOptions,
    split: Callable[[str], list[str]],
    lines: Callable[[list[str]], str],
    records: Callable[[list[str]], Sequence[Record]],
    show: Callable[["Screen", Sequence[Record]], None],
) -> None:
    """Prints `lines` or `records` of the operands, or else of stdin's values."""

    def converted(convert: Callable[[list[str]], Result]) -> Iterable[Result]:
        if not operands:
            return streamed(stdin_blocks(context), lambda text: convert(split(text)))
        return [
            convert(
                [part for text in operands for part in (split(text) if "," in text else [text])]
            )
        ]

    if not layout.is_bare:
        print_records(converted(records), layout.as_json, show)
        return
    for text in converted(lines):
        sys.stdout.write(text)
        sys.stdout.flush()
