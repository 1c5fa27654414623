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
from bf16cli.files.request import Labels, ReadRequest
from bf16cli.files.sharded import read_index
from bf16cli.files.text import examined, json_objects
from bf16cli.files.text.numbers import CellSpool, without_gaps
from bf16cli.files.text.printed import holds_a_list, read_printed
from bf16cli.files.text.rows import Blocks, choose_separator
from bf16cli.files.text.table import Table
from bf16cli.files.text.words import choose_words, read_words, wants_words
from bf16cli.tensors.storage import BLOCK, Blob
from bf16cli.tensors.tensor import Source, Tensor

# Lists and JSON are held whole.
MAX_WHOLE_TEXT = 64 << 20
# A table's line; a file that is one single line may be of any length.
MAX_LINE = 16 << 20
_SAMPLE_CHARACTERS = 1 << 16
# A terminal's colours, the Ctrl-Z that ends a DOS file, and byte-order marks inside joined files.
_NOISE = re.compile(r"\x1b\[[0-9;]*m|\x1a|\ufeff")
# A no-break or thin space groups digits, as an apostrophe does, and must not part two numbers.
_GROUP_SPACE = re.compile(r"(?<=\d)[\xa0\u2009\u202f](?=\d{3}(?!\d))")
# A quoted cell may hold a line break.
_WHOLE_ROWS = re.compile(r'(?:(?:[^"\n]++|"[^"]*+")*+\n)++')


def _whole_part(text: str, end: str) -> int:
    """The length of the text up to its last `end`. A line break inside quotes ends no row."""
    rows = _WHOLE_ROWS.match(text) if end == "\n" and '"' in text else None
    return rows.end() if rows else text.rfind(end) + 1


def _blocks(blob: Blob, request: ReadRequest, end: str = "\n") -> Iterator[tuple[int, str]]:
    """The text in blocks that stop after an `end`, each with the number of its first line."""
    decoder = codecs.getincrementaldecoder(json.detect_encoding(blob.bytes_at(0, 4)))("replace")
    newlines, line, text = io.IncrementalNewlineDecoder(decoder, translate=True), 1, ""
    for start in range(0, blob.size, BLOCK):
        request.options.reporter.progress(f"reading {request.place}", start, blob.size)
        is_last = start + BLOCK >= blob.size
        text += newlines.decode(blob.bytes_at(start, BLOCK), is_last)
        if any(mark in text for mark in "\x1b\x1a\ufeff"):
            text = _NOISE.sub("", text)
        text = text if text.isascii() else _GROUP_SPACE.sub("'", text)
        if cut := len(text) if is_last else _whole_part(text, end):
            yield line, text[:cut]
            line, text = line + text.count("\n", 0, cut), text[cut:]
        if len(text) > MAX_LINE:
            raise InputError(f"{request.place}, line {line} is limited to {MAX_LINE:,} characters.")


def _whole(blob: Blob, request: ReadRequest) -> str:
    if blob.size > (limit := MAX_WHOLE_TEXT):
        raise InputError(f"{request.place} is held whole, so limited to {limit:,} bytes. Use .npy.")
    return "".join(block for _, block in _blocks(blob, request, end=""))


def _read_one_row(head: str, blob: Blob, request: ReadRequest) -> Tensor:
    """A single line of any length, as ndarray.tofile(sep=...) writes it."""
    head = head[:_SAMPLE_CHARACTERS].rstrip(",-+")
    separator = choose_separator(head, request)
    # The last cell may be cut short.
    sample = [cell.strip() for cell in head.split(separator)[:-1]]
    spool = CellSpool(request, choose_words(sample, request), sample)
    for _, block in _blocks(blob, request, end=separator or " "):
        spool.add(block.rstrip("\n").removesuffix(separator or "").split(separator))
    return spool.flat()


def _read_rows(head: str, blocks: Blocks, request: ReadRequest) -> list[Tensor]:
    try:
        return read_words(head, blocks, request) or Table(blocks, request).read()
    except csv.Error as error:
        raise InputError(f"{request.place}: {error}. Is a quote left open?") from None


def read(blob: Blob, request: ReadRequest) -> Source:
    request = replace(request, labels=Labels(request.place))
    if request.options.is_compared:
        request.options.compared_labels.append(request.labels)
    blocks = partial(_blocks, blob, request)
    _, head = next(blocks(end=""), (1, ""))
    if not head.strip():
        raise InputError(f"{request.place} is empty: it holds only blank space.")
    if json_objects.START.match(head):
        values = json_objects.parse_json(_whole(blob, request), request)
        if "weight_map" in values:
            return read_index(values["weight_map"], blob, request)
        tensors = json_objects.read_object(values, request)
    elif examined.START.match(head) and request.name is None and not wants_words(request):
        tensors = [examined.read_examined(blocks, request)]
    elif holds_a_list(head):
        tensors = [read_printed(_whole(blob, request), replace(request, name=None))]
    elif len(head) > BLOCK // 4 and not any("\n" in block.rstrip() for _, block in blocks(end="")):
        tensors = [_read_one_row(head, blob, request)]
    else:
        tensors = _read_rows(head, blocks, request)
    return Source([*without_gaps(tensors, request)], is_checkpoint=len(tensors) > 1)
