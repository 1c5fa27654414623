"""Bit patterns as text: hex words, C initialisers and Verilog's $readmemh files."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import BadCell
from bf16cli.files.text.spooling import CellSpool
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import INTEGER_FORMATS
from bf16cli.tensors.tensor import ELEMENTS, Element, Source
from bf16cli.text import quoted, typed

HEX_SUFFIXES = (".hex", ".mem", ".vmem")
_WORD = re.compile(r"(?:0x|[0-9]*'h)?([0-9a-f][0-9a-f_]*)", re.I)
_PREFIXED = re.compile(r"(0x|[0-9]*'h)[0-9a-f_]+", re.I)
_UNKNOWN_BITS = re.compile(r"[0-9a-fxz?_]+", re.I)
_COMMENT = re.compile(r"//[^\n]*|#[^\n]*|/\*.*?(\*/|\Z)", re.S)
_SEPARATORS = re.compile(r"[\s,;{}\"]+")
_OFFSET_DUMP = re.compile(r"\s*0{6,}:?(\s+[0-9a-f]{2,8}\b)+", re.I)


@dataclass(frozen=True)
class Words:
    element: Element
    decimal: bool = False

    def _one(self, cell: str) -> int:
        width, cell = 8 * self.element.storage.itemsize, cell.strip()
        if re.fullmatch(rf"(0b)?[01]{{{width}}}", cell):
            return int(cell, 2)
        if self.decimal and re.fullmatch(r"-?[0-9]{1,20}", cell):
            if -(1 << width - 1) <= int(cell) < 1 << width:
                return int(cell) % (1 << width)
        elif word := _WORD.fullmatch(cell):
            value = int(word[1].replace("_", ""), 16)
            if value < 1 << width:
                return value
            if re.match(r"(0x)?ffff", cell, re.I):
                raise ValueError(
                    f"{quoted(cell)} is wider than the other words, as printf('%x') makes a"
                    " negative int16. Print them as unsigned."
                )
        elif _UNKNOWN_BITS.fullmatch(cell):
            raise ValueError(f"{quoted(cell)} has unknown bits (x or z), so it has no value.")
        else:
            raise ValueError(
                f"{quoted(cell)} is not a bit pattern. For numbers, drop the @ suffix."
            )
        raise ValueError(f"{quoted(cell)} does not fit the {width} bits of {self.element.name}.")

    def read(self, cells: Sequence[str]) -> Array:
        known = dict.fromkeys(cells, 0)
        for cell in known:
            try:
                known[cell] = self._one(cell)
            except ValueError as error:
                raise BadCell(cells.index(cell), str(error)) from None
        storage = self.element.storage
        words = np.fromiter(map(known.__getitem__, cells), f"u{storage.itemsize}", len(cells))
        return words.view(storage)


def is_word(cell: str, needs_prefix: bool = False) -> bool:
    if needs_prefix:
        return bool(_PREFIXED.fullmatch(cell))
    return bool(_WORD.fullmatch(cell.lstrip("-")) or re.fullmatch(r"[0-9a-fxz]{4}", cell, re.I))


def _tokens(text: str) -> list[str]:
    return _SEPARATORS.sub(" ", text).split()


def sample_tokens(head: str) -> list[str]:
    return _tokens(_COMMENT.sub(" ", head))[:5000]


def refuse_offset_dump(head: str, place: str) -> None:
    lines = head.strip().split("\n")[:2]
    if _OFFSET_DUMP.match(lines[0]) and len(lines) == 2:
        offset, word, *_ = lines[0].split()
        if len(offset) != len(word) and re.match(r"\*|0{4}[0-9a-f]{2,}\b", lines[1], re.I):
            raise InputError(
                f"{place} looks like the output of od or hexdump: its first column holds offsets,"
                " not data. Read the binary file as FILE@bf16, or dump it with: od -An -v -tx2"
            )


def _looks_like_bare_hex(tokens: Sequence[str]) -> bool:
    if not tokens or not all(re.fullmatch(r"[0-9a-fA-F]{4}", token) for token in tokens):
        return False
    is_scientific = all(re.fullmatch(r"[1-9][eE]([12][0-9]|3[0-8])", token) for token in tokens)
    return not is_scientific and not all(re.fullmatch(r"[1-9][0-9]{3}", token) for token in tokens)


def choose_words(
    tokens: Sequence[str], request: Request, in_brackets: bool = False
) -> Words | None:
    """How to read a sample's cells as bit patterns, or None if they are numbers."""
    numeric = [
        token for token in tokens if re.match(r"[-+.]?[0-9]", token) or _WORD.fullmatch(token)
    ]
    fmt = request.options.fmt
    if request.as_integers:
        return None
    if request.bits_of:
        digits = 2 * request.bits_of.storage.itemsize
        is_decimal = all(re.fullmatch(r"-?[0-9]+", token) for token in numeric) and (
            in_brackets
            or any(token[0] == "-" or len(token.lstrip("0")) > digits for token in numeric)
        )
        return Words(request.bits_of, is_decimal and request.suffix not in HEX_SUFFIXES)
    is_hex_file = request.suffix in HEX_SUFFIXES
    prefixed = [token for token in numeric if _PREFIXED.fullmatch(token)]
    if is_hex_file or (prefixed and len(prefixed) >= len(numeric) - 1):
        widths = [len(w[1].replace("_", "")) for token in numeric if (w := _WORD.fullmatch(token))]
        if widths and min(widths) > 4:
            name = "f32"
        elif widths and max(widths) <= 2 and fmt.width != 8:
            raise InputError(
                f"{request.place} holds 8-bit words. Name their type:"
                f" {typed(request.label + '@e4m3')}"
            )
        else:
            fits = fmt.width == (8 if max(widths, default=4) <= 2 else 16)
            name = fmt.name if fits and fmt not in INTEGER_FORMATS else "bf16"
        if is_hex_file or name != fmt.name:
            request.note(f"read as hex words of {name}. Another type needs a suffix such as @f16.")
        return Words(ELEMENTS[name])
    if not in_brackets and _looks_like_bare_hex(numeric) and len(numeric) >= len(tokens) - 1:
        raise InputError(
            f"{request.place} is ambiguous: its words, such as {numeric[0]}, look like hex."
            f" Type {typed(f'{request.label}@{fmt.name}')} for bit patterns,"
            f" or {typed(request.label + '@int')} for decimal numbers."
        )
    return None


def _without_comments(blocks: Iterable[tuple[int, str]], place: str) -> Iterator[tuple[int, str]]:
    still_open = ""
    for line, block in blocks:
        text = still_open + block
        comments = list(_COMMENT.finditer(text))
        still_open = "/*" if comments and comments[-1][1] == "" else ""
        yield line, _COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    if still_open:
        raise InputError(f"{place} ends inside a /* comment.")


def read_words(blocks: Iterable[tuple[int, str]], words: Words, request: Request) -> Source:
    spool = CellSpool(words, request)

    def add(line: int, text: str) -> None:
        tokens = _tokens(text)
        try:
            spool.add(tokens)
        except BadCell as bad:
            lines = (
                line + n
                for n, row in enumerate(text.split("\n"))
                if tokens[bad.position] in _tokens(row)
            )
            raise InputError(f"{request.place}, line {next(lines)}: {bad.problem}") from None

    for line, block in _without_comments(blocks, request.place):
        for position, part in enumerate(re.split(r"@([0-9a-fA-F]{1,16})", block)):
            if position % 2 == 0:
                add(line, part)
                line += part.count("\n")
            elif int(part, 16) != spool.count:
                raise InputError(
                    f"{request.place}, line {line}: the address jumps to @{part}, but the next"
                    f" element is @{spool.count:x}. Fill the gap, or remove the address."
                )
    return Source([spool.flat()])
