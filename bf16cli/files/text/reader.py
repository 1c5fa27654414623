"""Decodes a text file and hands it to the reader for its kind."""

import io
import json
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text import lists, objects, words
from bf16cli.files.text.layout import find_layout
from bf16cli.files.text.numbers import (
    Cells,
    Numbers,
    lost_digits_note,
    uses_decimal_comma,
)
from bf16cli.files.text.spooling import CellSpool
from bf16cli.files.text.table import choose_columns, read_table
from bf16cli.tensors.storage import BLOCK, Blob
from bf16cli.tensors.tensor import Source
from bf16cli.text import quoted

# JSON and pasted lists are held whole.
MAX_WHOLE_TEXT = 64 << 20
# A table's line; a file that is one single line may be of any length.
MAX_LINE = 16 << 20
_RAW_SUFFIXES = (".bin", ".raw", ".dump")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", *words.HEX_SUFFIXES)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f\x7f]")


def decoded(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), errors="replace")


def is_text(head: bytes, request: Request) -> bool:
    text = decoded(head)
    plain = sum(character.isascii() for character in text)
    if _CONTROL.search(text) or not plain:
        return not text
    if request.bits_of or request.suffix in _RAW_SUFFIXES:
        # A few raw values can happen to be printable, so these need a word and a separator.
        is_short_dump = request.suffix in _RAW_SUFFIXES and (len(text) < 5 or "\n" not in text)
        word = re.search(r"(^|[\s,;\[{(\"])-?(0x)?[0-9a-f_.]{2,}($|[\s,;\]})\"])", text, re.I)
        is_file_of_text = request.suffix in _TEXT_SUFFIXES
        return (is_file_of_text or (bool(word) and not is_short_dump)) and plain > 0.8 * len(text)
    return plain > 0.7 * len(text) or bool(re.search(r"[0-9]\s", text))


def _blocks(blob: Blob, request: Request, whole_lines: bool = True) -> Generator[tuple[int, str]]:
    """The text in blocks that end at a line's end, each with the number of its first line."""
    encoding = json.detect_encoding(blob.bytes_at(0, 4))
    with blob.opened() as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        try:
            line = 1
            while block := text.read(BLOCK):
                block += text.readline(MAX_LINE) if whole_lines else ""
                # A quoted cell may hold a line break.
                while whole_lines and block.count('"') % 2 and len(block) < 2 * BLOCK:
                    more = text.readline(MAX_LINE) + "".join(text.readlines(1 << 12))
                    block += more
                    if not more:
                        break
                if len(block) - block.rfind("\n") > MAX_LINE:
                    number = line + block.count("\n")
                    raise InputError(
                        f"{request.place}, line {number} is over {MAX_LINE:,} characters,"
                        " which is the limit. Write one value to a line."
                    )
                # DOS programs end a file with Ctrl-Z, and a joined file has a mark in its middle.
                yield line, block.replace("\x1a", "").replace("\ufeff", "")
                line += block.count("\n")
                request.options.host.progress(f"reading {request.place}", file.tell(), blob.size)
        finally:
            text.detach()


def _whole(blob: Blob, request: Request) -> str:
    if blob.size > MAX_WHOLE_TEXT:
        raise InputError(
            f"{request.place} has {blob.size:,} bytes, but JSON and bracketed lists are limited to"
            f" {MAX_WHOLE_TEXT:,}. Save it as .npy, or as one value to a line."
        )
    return "".join(block for _, block in _blocks(blob, request, whole_lines=False))


def _read_long_line(blob: Blob, head: str, cells: Cells, request: Request) -> Source:
    """One row of any length, as ndarray.tofile(sep=...) writes it."""
    separator = next((mark for mark in ";," if mark in head), None)
    spool, rest = CellSpool(cells, request), ""

    def add(text: str) -> None:
        if "\n" in text.strip():
            raise InputError(
                f"{request.place} has rows of over {BLOCK:,} characters. Save it as .npy."
            )
        spool.add_elements(text.split(separator) if text.strip() else [])

    for _, block in _blocks(blob, request, whole_lines=False):
        whole, _, rest = (rest + block).rpartition(separator or ("\t" if "\t" in head else " "))
        if len(rest) > BLOCK:
            raise InputError(f"{request.place}: {quoted(rest)} is too long to be a number.")
        add(whole)
    add(rest)
    return Source([spool.flat()])


def _read_rows(blob: Blob, head: str, request: Request) -> Source:
    words.refuse_offset_dump(head, request.place)
    tokens = words.sample_tokens(head)
    numbers = Numbers(request.options.fmt, request.options.decimal_comma)
    bits = words.choose_words(tokens, request) if request.name is None else None
    if len(head) >= BLOCK and "\n" not in head.strip():
        return _read_long_line(blob, head, bits or numbers, request)
    if bits and (not tokens or words.is_word(tokens[0].lstrip("@"))) and not request.options.header:
        return words.read_words(_blocks(blob, request), bits, request)
    head = head if len(head) < BLOCK else head.rpartition("\n")[0]
    is_hex = bits or request.bits_of

    def is_value(cell: str) -> bool:
        return numbers.accepts(cell) or words.is_word(cell, needs_prefix=not is_hex)

    layout = find_layout(head, is_value, request)
    columns = choose_columns(layout, request)
    sample = [row[n] for _, row in layout.sample for n in columns if n < len(row)]
    if numbers.decimal_comma is None:
        everything = [cell for _, row in layout.sample for cell in row]
        numbers = replace(numbers, decimal_comma=uses_decimal_comma(everything))
    cells = bits or words.choose_words(sample, request) or numbers
    if note := lost_digits_note(sample):
        request.note(note)
    return read_table(_blocks(blob, request), layout, columns, cells, request)


def read(blob: Blob, request: Request, read_index: Callable[[object], Source]) -> Source:
    with closing(_blocks(blob, request, whole_lines=False)) as blocks:
        head = next(blocks, (1, ""))[1]
    if not head.strip():
        raise InputError(f"{request.place} is empty: it holds only blank space.")
    if re.match(r'\s*(\[\s*)?\{\s*["}]', head):
        document = objects.load(_whole(blob, request), request.place)
        if isinstance(document, dict) and "weight_map" in document:
            return read_index(document["weight_map"])
        return objects.read_object(document, request)
    start = lists.find_start(head)
    if start is not None:
        return lists.read_list(_whole(blob, request)[start:], replace(request, name=None))
    return _read_rows(blob, head, request)
