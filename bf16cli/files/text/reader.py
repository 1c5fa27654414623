"""Decodes a text file and hands it to the reader for its kind."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.sharded import read_index
from bf16cli.files.text.lists import parse_json, read_object
from bf16cli.files.text.numbers import CellSpool, without_gaps
from bf16cli.files.text.printed import holds_a_list, read_printed
from bf16cli.files.text.rows import choose_separator
from bf16cli.files.text.table import Table
from bf16cli.files.text.words import HEX_SUFFIXES, choose_words, read_words
from bf16cli.tensors.storage import BLOCK, Blob
from bf16cli.tensors.tensor import Source

# Lists and JSON are held whole.
MAX_WHOLE_TEXT = 64 << 20
# A table's line; a file that is one single line may be of any length.
MAX_LINE = 16 << 20
_RAW_SUFFIXES = (".bin", ".raw", ".dump")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", *HEX_SUFFIXES)
# A terminal's colours, the Ctrl-Z that ends a DOS file, and the mark inside joined files.
_NOISE = re.compile(r"\x1b\[[0-9;]*m|\x1a|\ufeff")
# A no-break or thin space groups digits, as an apostrophe does, and must not part two numbers.
_GROUP_SPACE = re.compile(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3}(?!\d))")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f\x7f]|\x1b[^\[]")
# A quoted cell may hold a line break.
_WHOLE_ROWS = re.compile(r'(?:(?:[^"\n]++|"[^"]*+")*+\n)++')


def is_text(head: bytes, request: Request) -> bool:
    text = head.decode(json.detect_encoding(head), errors="replace")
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


def _blocks(blob: Blob, request: Request, end: str = "\n") -> Iterator[tuple[int, str]]:
    """The text in blocks that stop after an `end`, each with the number of its first line."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(blob.bytes_at(0, 4)))("replace")
    newlines, line, text = io.IncrementalNewlineDecoder(decoder, translate=True), 1, ""
    for start in range(0, blob.size, BLOCK):
        request.options.host.progress(f"reading {request.place}", start, blob.size)
        is_last = start + BLOCK >= blob.size
        text += newlines.decode(blob.bytes_at(start, BLOCK), is_last)
        if any(mark in text for mark in "\x1b\x1a\ufeff"):
            text = _NOISE.sub("", text)
        text = text if text.isascii() else _GROUP_SPACE.sub("'", text)
        rows = _WHOLE_ROWS.match(text) if end == "\n" and '"' in text else None
        if cut := len(text) if is_last else rows.end() if rows else text.rfind(end) + 1:
            yield line, text[:cut]
            line, text = line + text.count("\n", 0, cut), text[cut:]
        if len(text) > MAX_LINE:
            raise InputError(f"{request.place}, line {line} is limited to {MAX_LINE:,} characters.")


def _whole(blob: Blob, request: Request) -> str:
    if blob.size > (limit := MAX_WHOLE_TEXT):
        raise InputError(f"{request.place} is held whole, so limited to {limit:,} bytes. Use .npy.")
    return "".join(block for _, block in _blocks(blob, request, end=""))


def read(blob: Blob, request: Request) -> Source:
    blocks = partial(_blocks, blob, request)
    head = next(blocks(""), (1, ""))[1]
    if not head.strip():
        raise InputError(f"{request.place} is empty: it holds only blank space.")
    if re.match(r'\s*+((#|//|```).*\s*+)*+(\[\s*+)?\{\s*+["}]', head):
        values = parse_json(_whole(blob, request), request)
        if "weight_map" in values:
            return read_index(values["weight_map"], blob, request)
        tensors = read_object(values, request)
    elif holds_a_list(head):
        tensors = [read_printed(_whole(blob, request), replace(request, name=None))]
    elif len(head) > BLOCK // 4 and not any("\n" in block.rstrip() for _, block in blocks("")):
        # One row of any length, as ndarray.tofile(sep=...) writes it.
        separator = choose_separator(head := head[: 1 << 16].rstrip(",-+"), request)
        sample = [cell.strip() for cell in head.split(separator)[:-1]]
        spool = CellSpool(request, choose_words(sample, request), sample)
        for _, block in blocks(separator or " "):
            spool.add(block.rstrip("\n").removesuffix(separator or "").split(separator))
        tensors = [spool.flat()]
    else:
        try:
            tensors = read_words(head, blocks, request) or Table(blocks, request).read()
        except csv.Error as error:
            raise InputError(f"{request.place}: {error}. Is a quote left open?") from None
    return Source([*without_gaps(tensors, request)], is_checkpoint=len(tensors) > 1)
