"""The operands of the scalar commands: from the command line, or from stdin as it arrives."""

import codecs
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar, cast

import typer

from bf16cli.cli.terminal import show
from bf16cli.errors import InputError
from bf16cli.formats.elements import FloatFormat
from bf16cli.formats.parsing import MAX_NUMBER_LENGTH
from bf16cli.formats.scaled import MAX_SCALED_VALUES
from bf16cli.report.json import plain
from bf16cli.text import quoted

if TYPE_CHECKING:
    from bf16cli.commands.scalar.api import Decoder, Encoder, Numbers

_BLOCK = 1 << 20
# 0,5 or 1,234.5 could be one number or several.
_AMBIGUOUS_COMMA = (
    r"(?<!\S)[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?(?!\S)"
    r"|(?<!\S)-?[0-9]{1,3}(?:,[0-9]{3})+\.[0-9]+(?!\S)"
)
# The offset that od or hexdump prints before a line's words, and the first of those.
_OFFSET = r"\s*(0[0-9a-fA-F]{5,8}):?[ \t]+(\w+)"

Result = TypeVar("Result")


class Form(Enum):
    TABLE = auto()
    PLAIN = auto()
    JSON = auto()


def choose_form(table: bool, is_plain: bool, as_json: bool) -> Form:
    asked = [
        form for form, is_asked in zip(Form, (table, is_plain, as_json), strict=True) if is_asked
    ]
    if len(asked) > 1:
        raise InputError("Choose one of --table, --plain and --json.")
    default = Form.TABLE if sys.stdout.isatty() else Form.PLAIN
    return asked[0] if asked else default


def split_values(text: str, are_numbers: bool) -> list[str]:
    """Values parted by blanks, commas or semicolons; # begins a comment."""
    if "#" in text:
        text = re.sub(r"(?<!\S)#.*", "", text)
    if "," in text and are_numbers and (doubtful := re.search(_AMBIGUOUS_COMMA, text)):
        raise InputError(
            f"{quoted(doubtful[0])} is ambiguous: one number or two? Use a decimal point,"
            " and put a space between values."
        )
    for mark in ',;[]"':
        text = text.replace(mark, " ")
    return text.split()


def refuse_offsets(text: str) -> None:
    """The offsets of a dump would be decoded too. They have another width than its words."""
    if (found := re.match(_OFFSET, text)) and len(found[1]) != len(found[2]):
        raise InputError(
            f"{quoted(found[1])} looks like an offset of a dump. Dump with od -An -v -tx2, which"
            " prints none. If it is a bit pattern, put 0x before it."
        )


def joined_fields(text: str, fmt: FloatFormat) -> str:
    """Joins binary digits that are grouped as sign, exponent and fraction, or as bytes."""
    if " " not in text or not fmt.fraction_bits:
        return text
    fields = rf"[01] [01]{{{fmt.exponent_bits}}} [01]{{{fmt.fraction_bits}}}"
    octets = fields if fmt.width % 8 else " ".join(["[01]{8}"] * (fmt.width // 8))
    return re.sub(
        rf"(?<!\S)({fields}|{octets})(?!\S)", lambda found: found[0].replace(" ", ""), text
    )


def _stdin_blocks(context: typer.Context) -> Iterator[str]:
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


def _converted(blocks: Iterable[str], convert: Callable[[str], Result]) -> Iterator[Result]:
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


def print_numbers(groups: Iterable["Numbers[Any]"], as_json: bool) -> None:
    """Prints each group as it comes. In JSON, their entries form one list."""
    if not as_json:
        for group in filter(len, groups):
            show(group, as_json=False)
        return
    opening, as_line = "[", json.JSONEncoder(allow_nan=False, check_circular=False).encode
    for record in chain.from_iterable(groups):
        sys.stdout.write(f"{opening}\n  {as_line(plain(record))}")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def stream(
    context: typer.Context,
    operands: list[str] | None,
    split: Callable[[str], list[str]],
    coder: "Encoder | Decoder",
    form: Form,
    at_once: bool = False,
) -> None:
    """Answers the operands, or else stdin's values: as they arrive, unless `at_once`."""

    def groups(convert: Callable[[list[str]], Result]) -> Iterable[Result]:
        if operands and list(operands) != ["-"]:
            lists = (split(text) if "," in text else [text] for text in operands)
            return [convert(list(chain.from_iterable(lists)))]
        blocks = _stdin_blocks(context)
        if at_once:
            words = chain.from_iterable(_converted(blocks, split))
            # One more than the limit, so that the coder refuses it.
            return [convert(list(islice(words, MAX_SCALED_VALUES + 1)))]
        return _converted(blocks, lambda text: convert(split(text)))

    if form is not Form.PLAIN:
        print_numbers(groups(coder.report), form is Form.JSON)
        return
    for text in groups(coder.lines):
        sys.stdout.write(text)
        sys.stdout.flush()
