"""Printed tensors: finds each list, strips what wraps it, and takes its dtype from the wrapper."""

import re
from collections.abc import Sequence
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.bits import refuse_if_ambiguous
from bf16cli.files.request import Request
from bf16cli.files.text.lists import read_list
from bf16cli.files.text.numbers import BadCell, Numbers, note_skipped, refuse_factor
from bf16cli.formats.arrays import Array
from bf16cli.formats.decimals import values_that_print
from bf16cli.formats.elements import FLOAT_FORMATS, Format, find_format
from bf16cli.formats.encoding import same_values, to_bits
from bf16cli.tensors.tensor import ELEMENTS, Tensor, element_of
from bf16cli.text import quoted

_VALUE = r"[-+\N{MINUS SIGN}]?(?:\.?\d[\w.]*+(?:[-+]\d++)?|nan|inf(?:inity)?|true|false|null|none)"
_CALL = r"(?:tensor|array|float\d\w{0,20})\("
_START = re.compile(
    rf"""(?P<shape> \b(?:shape|size|strides?)\W{{0,4}}[\[(][\d, ]*+[\])] )
    | (?P<tag> \[[ ]*+[\d.]++\] (?=[ \t:=]*+[-\w<] | [ ]++\[(?![\d.]++\])) | \[[\d,]++\][:<] )
    | (?<![\w\]]) (?:\[\s*+){{1,40}}+ (?:  # A list, known by its first or second element.
        {_VALUE}(?:[\s,\]]|/\d+,|\(|\Z) | ["'\](] | [\w.]{{0,40}}{_CALL} | \Z
        | [^\[\]\n]{{0,40}},[ ]{_VALUE}[,\]] )
    | ^[ \t]*+(?:\w++[ ]*+=[ ]*+)?(?P<tuple>\()\(*+{_VALUE},
    | (?:{_CALL}|\b(?:numpy|value)=[ ]?(?={_VALUE}[)>])) (?P<scalar>{_VALUE})""",
    re.I | re.M | re.X,
)
# A line of bare numbers, or one whose first or last cell is a number.
_ROW = re.compile(
    r"^[ \t]*+[-+.]?\d(?:[-+.\deE,;| \t]*+$|[\d.]*+[,;|\t][^ ].*)|[,;|\t][-+]?[\d.]++$", re.M
)
_KEYWORD = re.compile(r"\b\w{1,20}=(\w*\([^()]{0,200}\)|<[^<>]{0,200}>|'[^']{0,200}'|[\w.]+)")
_DTYPE = re.compile(r"dtype[=:] ?(?:dtype\(|<dtype: )?['\"]?(?:\w+\.)*(\w+)|\.(b?float16)\(")


class PrintedValues:
    """Reads each decimal as the value of its format that prints so."""

    def __init__(self, fmt: Format, text: str) -> None:
        self.fmt, self.element, self._several = fmt, element_of(fmt), 0
        decimals = {len(match[1]) for match in re.finditer(r"\.(\d*)", text)}
        # Some printers drop trailing zeros, so the longest fraction tells the precision.
        self._decimals = max(decimals, default=0)
        # One decimal is how 0.9 is typed, and no printer's precision.
        self._is_fixed = len(decimals) == 1 < self._decimals and not re.search(r"[\d.][eE]", text)
        # Exact values without padding, such as 0.5 and 1.25, were not cut short.
        self._is_cut = bool(re.search(r"\.\d++(?<=\d0)", text))

    def read(self, cells: Sequence[str]) -> Array:
        printed = Numbers(self.fmt).read(cells)
        values, fits, is_shared = values_that_print(cells, printed, self.fmt, self._decimals)
        if not fits.all():
            position = int(fits.argmin())
            problem = f"no value of {self.fmt.name} prints as {quoted(cells[position])}."
            raise BadCell(position, f"{problem} To have it rounded, remove the dtype.")
        self._several += int(is_shared.sum())
        self._is_cut |= not same_values(values, printed).all()
        return to_bits(values, self.fmt)

    def with_doubt(self, tensor: Tensor, request: Request) -> Tensor:
        if self._is_cut and self._several:
            request.note(
                f"the digits of {self._several:,} of its elements fit several values of"
                f" {self.fmt.name}, and the nearest is taken. Print more digits, as with"
                " set_printoptions(precision=10) or tolist()."
            )
            return replace(tensor, uncertainty=10.0**-self._decimals / 2 * self._is_fixed)
        if self._is_cut and tensor.narrow_format:
            request.note(f"read as the values of {self.fmt.name} that print so.")
        return tensor


def holds_a_list(head: str) -> bool:
    """Rows of numbers make it a table, whose titles may mention a list such as [0, 1]."""
    head = head[: 1 << 16]
    start = next((m for m in _START.finditer(head) if not (m["shape"] or m["tag"])), None)
    if start is None:
        return False
    lead = head[: start.start()].rpartition("\n")[2].strip()
    is_mentioned = start[0][0] == "[" and lead and not lead.endswith(("(", "="))
    return not is_mentioned or not _ROW.search(re.sub(r"\[[^\]]*\]?", "[]", head))


def _list_end(text: str, start: int, place: str) -> int:
    depth = 0
    for mark in re.compile(r"[\[(\])]").finditer(text, start):
        if not (depth := depth + (1 if mark[0] in "[(" else -1)):
            return mark.end()
    raise InputError(f"{place} is truncated: a bracket is never closed.")


def _without_prefixes(body: str, lead: str, place: str) -> str:
    """Takes from each later line the words that also begin the first, whatever their digits."""
    if re.match(r"\s*[\d.]{1,9}\s", lead):
        raise InputError(f"{place}: the number in {quoted(lead)} may begin every line. Remove it.")
    pattern = ""
    for word in reversed(re.split(r"\s+|(?<=\D:)", lead.strip())[:20] if lead.strip() else []):
        digits = r"\\d+" if re.search(r"[^-\d.]", word) else r"\\d"
        shape = re.sub(digits[1:], digits, re.escape(word))
        pattern = rf"(?:[ \t]*+{shape}(?:(?<=:)|(?![\w.,\]])){pattern})?" if word else pattern
    return re.sub("\n" + pattern, "\n", body) if pattern else body


def _without_calls(body: str) -> str:
    """np.float32(0.9) is 0.9, and a tuple is a list."""
    body = re.sub(r",\s*+" + _KEYWORD.pattern, "", body.replace("nan(ind)", "nan"))
    body, calls = re.subn(r"\b[A-Za-z_][\w.]{0,40}\(", "", body)
    return body.replace(")", "" if calls else "]").replace("(", "[")


def _take_apart(text: str, place: str) -> tuple[list[str], str]:
    """The lists, and the text around them."""
    bodies, around, done, position = [], [], 0, 0
    while match := _START.search(text, position):
        position = match.end()
        if match["shape"] or match["tag"]:
            around.append(text[done : match.start()] + (match["tag"] or ""))
        else:
            start = max(match.start(), match.start("tuple"), match.start("scalar"))
            position = position if match["scalar"] else _list_end(text, start, place)
            body = text[start:position]
            if "\n" in body:
                body = _without_prefixes(body, text[text.rfind("\n", 0, start) + 1 : start], place)
            bodies.append(_without_calls(body) if "(" in body else body)
            around.append(text[done:start] + "\n")
        done = position
    return bodies, "".join(around) + text[done:]


def read_printed(text: str, request: Request) -> Tensor:
    bodies, wrapper = _take_apart(text, request.place)
    data = bodies[0] if len(bodies) == 1 and bodies[0][0] == "[" else f"[{', '.join(bodies)}]"
    refuse_factor(request, map(str.strip, wrapper.split("\n")))
    if (stray := _ROW.search(wrapper)) or wrapper.count("]") > wrapper.count("["):
        what = quoted(stray[0].strip()) if stray else "a ]"
        raise InputError(f"{request.place} has {what} outside its list. Keep only whole lists.")
    named = _DTYPE.findall(text) if "dtype" in text or "float16" in text else []
    dtypes = {"".join(groups).lower() for groups in named}
    if len(dtypes) > 1 or 0 < len(named) < len(bodies):
        raise InputError(f"{request.place} holds several lists of unlike dtypes. Keep one.")
    if len(bodies) > 1:
        request.note(f"its {len(bodies):,} tensors are read as one, stacked on a new first axis.")
    # A bare float is Python's, which is a double.
    fmt = find_format(dtype := next(iter(dtypes - {"float"}), ""))
    values = PrintedValues(fmt, data) if fmt and fmt in FLOAT_FORMATS else None
    tensor = read_list(data, request, values)
    if dtype in ELEMENTS and not request.bits_of and not request.as_integers:
        refuse_if_ambiguous(replace(tensor, element=ELEMENTS[dtype]), request.options.fmt)
    lines = (re.sub(r"[(,:]\s*+" + _KEYWORD.pattern, "", wrapper)).split("\n")
    numbered = filter(re.compile(r"(?<![\w.])(?<!\w:)\d").search, lines)
    note_skipped(request, "the text around the list", numbered)
    return values.with_doubt(tensor, request) if values else tensor
