"""Bit patterns as text: hex words, dumps and Verilog's $readmemh files."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.index import has_index
from bf16cli.files.text.numbers import MISSING, BadCell, CellSpool, is_number
from bf16cli.files.text.rows import Blocks
from bf16cli.files.text.skipping import note_skipped
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import INTEGER_FORMATS
from bf16cli.tensors.tensor import ELEMENTS, Element, Tensor
from bf16cli.text import quoted, typed

# The bases that bare words may have in files of these kinds.
_BASES = {".hex": (16,), ".mem": (2, 16), ".vmem": (2, 16)}
HEX_SUFFIXES = tuple(_BASES)
_WORD = re.compile(r"(0x|[0-9]*'h)?([0-9a-f][0-9a-f_]*)", re.I)
# With the unknown bits that a simulator prints.
_ANY_WORD = re.compile(_WORD.pattern + "|[0-9a-fxz]{4}", re.I)
COMMENT = re.compile(r"//[^\n]*|#(?!N/A|[A-Z/0]+[!?])[^\n]*|/\*(?:(?!/\*).)*?\*/", re.S)
# A word, or the gap between two commas.
_TOKEN = re.compile(r"[^\s,;{}\"]+|(?<=,)(?= *,)")
# What is wrong with a cell that is no word, by the first form that it has.
_FAULTS = {
    "": "is missing. Fill the gap.",
    r"-\w+|(0x)?ffff\w{4}": "is wider than the other words, or signed. Print them unsigned.",
    r"0x\w+": "is too wide. If it is an address, remove it from each line.",
    _WORD.pattern: "is too wide, or in another base. Put 0x before hex and 0b before binary.",
    r"[0-9a-fxz?_]+": "has unknown bits (x or z), so it has no value.",
    r"[0-9a-f]{7,8}:": (
        "is an address, as xxd prints it. xxd also shows a little-endian word with its bytes"
        " swapped. Give the raw file, or dump it with od -An -v -tx2."
    ),
    r".*:|<.*|/\*.*": "is an address, a label or an open comment. Remove it from each line.",
    r"(?s).*": "is not a bit pattern. For numbers, drop the @ suffix.",
}


@dataclass
class WordCells:
    element: Element
    # The bases that bare words may be in. Each word that is read rules some out.
    bases: tuple[int, ...] = (2, 16)
    # Whether the first base wins where several fit. Otherwise such a word is refused.
    prefers_first: bool = True

    def _value(self, cell: str, base: int) -> int | None:
        width, word = 8 * self.element.storage.itemsize, _WORD.fullmatch(cell)
        is_binary = re.fullmatch(rf"(0b)?[01]{{{width}}}", cell)
        if is_binary and (base == 2 or cell[1] == "b"):
            return int(cell, 2)
        # In a .hex file, a full row of binary digits is too wide, whatever zeros it begins with.
        may_be_hex = base == 16 and (2 in self.bases or not is_binary)
        if word and (word[1] or may_be_hex):
            value = int(word[2].replace("_", ""), 16)
        elif base == 10 and re.fullmatch(r"0|-?[1-9][0-9]{0,19}", cell):
            value = int(cell)
        else:
            return None
        return value % (1 << width) if -(1 << (width - 1)) <= value < (1 << width) else None

    def read(self, cells: Sequence[str]) -> Array:
        readings: dict[int, dict[str, int]] = {base: {} for base in self.bases}
        for cell in dict.fromkeys(cells):
            # A word with 0x is the same in every base, and so is read once.
            in_any = self._value(cell.strip(), 16) if "0x" in cell else None
            for base in list(readings):
                if (value := in_any or self._value(cell.strip(), base)) is None:
                    del readings[base]
                else:
                    readings[base][cell] = value
            if not readings:
                form = next(form for form in _FAULTS if re.fullmatch(form, cell.strip(), re.I))
                raise BadCell(cells.index(cell), f"{quoted(cell)} {_FAULTS[form]}")
        self.bases, (known, *others) = tuple(readings), readings.values()
        unlike = (cell for other in others for cell in known if other[cell] != known[cell])
        if not self.prefers_first and (cell := next(unlike, "")):
            doubt = f"is ambiguous: hex or {'binary' if 2 in readings else 'decimal'}?"
            advice = "Put 0x before hex words, 0b before binary ones, or [ ] around decimal ones."
            raise BadCell(cells.index(cell), f"{quoted(cell)} {doubt} {advice}")
        storage = self.element.storage
        words = np.fromiter(map(known.__getitem__, cells), f"u{storage.itemsize}", len(cells))
        return words.view(storage)


def wants_words(request: ReadRequest) -> bool:
    return bool(request.bits_of) or (request.suffix in HEX_SUFFIXES and not request.as_integers)


def is_value(request: ReadRequest, cell: str) -> bool:
    """A number or a word. A bare word counts only where bit patterns are asked for."""
    if is_number(cell):
        return True
    return bool((word := _ANY_WORD.fullmatch(cell)) and (word[1] or wants_words(request)))


def is_text_column(column: Sequence[str], request: ReadRequest) -> bool:
    """Whether most of the cells that are not missing are no values."""
    values = [is_value(request, cell) for cell in column if not MISSING.fullmatch(cell)]
    return 2 * sum(values) < len(values)


def _guess_element(words: Sequence[re.Match[str]], request: ReadRequest) -> Element:
    fmt, digits = request.options.fmt, [len(word[2].replace("_", "")) for word in words] or [4]
    are_bytes = max(digits) <= 2
    if are_bytes and fmt.width != 8:
        advice = typed(request.label + "@e4m3")
        raise InputError(f"{request.place} holds 8-bit words. Name their type: {advice}")
    if min(digits) > 4:
        name = "f32"
    elif fmt.width == (8 if are_bytes else 16) and fmt not in INTEGER_FORMATS:
        name = fmt.name
    else:
        name = "bf16"
    if request.suffix in HEX_SUFFIXES or name != fmt.name:
        request.note(f"read as hex words of {name}. Another type needs a suffix such as @f16.")
    return ELEMENTS[name]


def _refuse_parts_of_words(tokens: Sequence[str], element: Element, request: ReadRequest) -> None:
    """Words that all fit half the width are far likelier a dump of bytes than all subnormal."""
    half = element.storage.itemsize
    narrow = re.compile(rf"(?i)(0x|8'h)?[0-9a-f]{{1,{half}}}|(0b)?[01]{{8}}|-\d\d?|-?[12]\d\d")
    filled = [token for token in tokens if token.strip("0xX")]
    if half > 1 and len(tokens) > 1 and filled and all(map(narrow.fullmatch, tokens)):
        raise InputError(
            f"{request.place} is ambiguous: its words, such as {filled[0]}, are all narrower than"
            f" {element.name}, as in a dump of bytes. Give the raw file, or dump it with od -An -v"
            f" -tx{half}. If they are whole words, write {2 * half} hex digits for each."
        )


def choose_words(
    tokens: Sequence[str], request: ReadRequest, is_list: bool = False, has_wide_words: bool = False
) -> WordCells | None:
    """How to read a sample's cells as bit patterns, or None if they are numbers."""
    if request.as_integers:
        return None
    numeric = [t for t in tokens if re.match(r"[-+.]?[0-9]", t) or _WORD.fullmatch(t)]
    words = [word for token in numeric if (word := _WORD.fullmatch(token))]
    # One word may lack its 0x, as a bare 0 does.
    are_prefixed = sum(bool(word[1]) for word in words) >= max(1, len(numeric) - 1)
    if wants_words(request) or are_prefixed:
        element = request.bits_of or _guess_element(words, request)
        if not has_wide_words:
            _refuse_parts_of_words(numeric, element, request)
        return WordCells(element, _BASES.get(request.suffix, (10, 2, 16)), prefers_first=is_list)

    def all_are(pattern: str) -> bool:
        return all(re.fullmatch(pattern, token, re.I) for token in numeric)

    # Such as 1e10, or 1024.
    are_decimal = all_are(r"[1-9]e([12][0-9]|3[0-8])") or all_are(r"[1-9][0-9]{3}")
    is_bare_hex = all_are(r"[0-9a-f]{4}") and not are_decimal
    if is_bare_hex and not is_list and len(numeric) >= len(tokens) - 1:
        raise InputError(
            f"{request.place} is ambiguous: its words, such as {numeric[0]}, look like hex."
            f" Type {typed(f'{request.label}@{request.options.fmt.name}')} for bit patterns,"
            f" or {typed(request.label + '@int')} for decimal numbers."
        )
    return None


def read_words(head: str, blocks: Blocks, request: ReadRequest) -> list[Tensor]:
    """Words that run on from line to line. Nothing for other text, such as a table of words."""
    head = COMMENT.sub(" ", head[: 1 << 16])
    rows = [row for line in head.split("\n") if (row := _TOKEN.findall(line))]
    is_table = re.search(r"[,;|]|\t\w", head) and not re.search(r"[{@<]", head)
    if is_table or request.name is not None or request.options.header or has_index(rows):
        return []
    is_titled = not rows or not _ANY_WORD.fullmatch(rows[0][0].strip("@:-"))
    if is_titled or not (words := choose_words([token for row in rows for token in row], request)):
        return []
    spool, comments = CellSpool(request, words), list[str]()

    def where(position: int) -> str:
        token = list(_TOKEN.finditer(part))[position]
        lines_above = part.count("\n", 0, token.start())
        return f"line {line + lines_above}"

    for line, block in blocks():
        comments += filter(re.compile(r"\d").search, COMMENT.findall(block))
        block = COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), block)
        parts = re.split(r"@([0-9a-fA-F]{1,16})", block)
        for address, part in zip(["", *parts[1::2]], parts[::2], strict=True):
            if address and int(address, 16) != spool.count:
                raise InputError(
                    f"{request.place}, line {line}: the address jumps to @{address}, but the next"
                    f" element is @{spool.count:x}. Fill the gap, or remove the address."
                )
            spool.add(_TOKEN.findall(part), where)
            line += part.count("\n")
    note_skipped(request, "as a comment", (" ".join(comment.split()) for comment in comments))
    return [spool.flat()]
