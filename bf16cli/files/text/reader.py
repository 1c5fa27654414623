"""Decodes a text file and hands it to the reader for its kind."""

import io
import json
import re
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import Numbers
from bf16cli.files.text.objects import COMMENTS, Document, read_object
from bf16cli.files.text.printed import holds_a_list, read_printed
from bf16cli.files.text.rows import choose_separator
from bf16cli.files.text.spooling import CellSpool, without_gaps
from bf16cli.files.text.table import read_table
from bf16cli.files.text.words import HEX_SUFFIXES, choose_words, read_words
from bf16cli.tensors.storage import BLOCK, Blob
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import quoted

# JSON and pasted lists are held whole.
MAX_WHOLE_TEXT = 64 << 20
# A table's line; a file that is one single line may be of any length.
MAX_LINE = 16 << 20
_RAW_SUFFIXES = (".bin", ".raw", ".dump")
_TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".json", *HEX_SUFFIXES)
# A terminal's colours, the Ctrl-Z that ends a DOS file, and the mark inside joined files.
_NOISE = re.compile(r"\x1b\[[0-9;]*m|\x1a|\ufeff")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f\x7f]|\x1b[^\[]")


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
                for _ in range(1000 if whole_lines and block.count('"') % 2 else 0):
                    block += (more := text.readline(1 << 16))
                    if more.count('"') % 2:
                        block += "" if more.endswith("\n") else text.readline(MAX_LINE)
                        break
                if len(block) - block.rfind("\n") > MAX_LINE:
                    number = line + block.count("\n")
                    raise InputError(
                        f"{request.place}, line {number} is over {MAX_LINE:,} characters,"
                        " which is the limit. Write one value to a line."
                    )
                is_noisy = any(mark in block for mark in "\x1b\x1a\ufeff")
                yield line, _NOISE.sub("", block) if is_noisy else block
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


def _read_long_line(blob: Blob, head: str, request: Request) -> list[Tensor]:
    """One row of any length, as ndarray.tofile(sep=...) writes it."""
    options, rest = request.options, ""
    separator = choose_separator(head[: 1 << 16].rstrip(",-+"), request)
    words = choose_words(head[: 1 << 16].split(separator)[:-1], request)
    numbers = Numbers(options.fmt, options.decimal_comma, options.skips_missing)
    spool = CellSpool(words or numbers, request)
    for _, block in _blocks(blob, request, whole_lines=False):
        whole, _, rest = (rest + block).rpartition(separator or " ")
        if len(rest) > BLOCK:
            raise InputError(f"{request.place}: {quoted(rest)} is too long to be a number.")
        spool.add_elements(whole.split(separator) if whole else [])
    spool.add_elements(rest.split())
    return without_gaps([spool.flat()], request)


def _read_rows(blob: Blob, head: str, request: Request) -> list[Tensor]:
    with closing(_blocks(blob, request, whole_lines=False)) as blocks:
        if len(head) > BLOCK // 2 and not any("\n" in block.rstrip() for _, block in blocks):
            return _read_long_line(blob, head, request)
    with closing(_blocks(blob, request)) as blocks:
        head = next(blocks)[1]
        # A header as long as a block needs some rows below it.
        head += next(blocks, (0, ""))[1] if head.count("\n") < 3 else ""
    if request.name is None and not request.options.header:
        with closing(_blocks(blob, request)) as blocks:
            if tensor := read_words(head, blocks, request):
                return [tensor]
    return read_table(head, lambda: _blocks(blob, request), request)


def read(blob: Blob, request: Request, read_index: Callable[[object], Source]) -> Source:
    with closing(_blocks(blob, request, whole_lines=False)) as blocks:
        head = next(blocks, (1, ""))[1]
    if not head.strip():
        raise InputError(f"{request.place} is empty: it holds only blank space.")
    if re.match(COMMENTS.pattern + r'(\[\s*+)?\{\s*+["}]', head):
        try:
            document = Document(_whole(blob, request), request.place)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{request.place} is not JSON: {error}.") from None
        if document.weight_map is not None:
            return read_index(document.weight_map)
        tensors = read_object(document, request)
    elif holds_a_list(head):
        tensors = [read_printed(_whole(blob, request), replace(request, name=None))]
    else:
        tensors = _read_rows(blob, head, request)
    return Source(tensors, is_checkpoint=len(tensors) > 1)
