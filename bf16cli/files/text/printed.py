"""Printed tensors: finds each list, strips what wraps it, and takes its dtype from the wrapper."""

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from bf16cli.errors import InputError
from bf16cli.files.bits import refuse_if_ambiguous
from bf16cli.files.request import ReadOptions, Request
from bf16cli.files.text.lists import ELEMENT, read_list
from bf16cli.files.text.numbers import skip_text
from bf16cli.formats.decimals import values_that_print
from bf16cli.formats.elements import F32, FLOAT_FORMATS, Format, find_format
from bf16cli.formats.encoding import same_values, to_bits
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import ELEMENTS, Tensor, element_of
from bf16cli.text import quoted

_VALUE = r"[-+\N{MINUS SIGN}]?(?:\.?\d[\w.]*+(?:[-+]\d++)?|nan|inf(?:inity)?|true|false|null|none)"
_CALL = r"(?:tensor|array|float\d\w{0,20})\("
_SHAPE = re.compile(r"\b(?:[sS]hape|[sS]ize|strides?)\W{0,4}[\[(][\d, ]*+[\])]")
# Where data begins: a list, a tuple, or the one number of a scalar tensor.
_START = re.compile(
    rf"""(?<![\w\]]) (?!  # No list, but the [0] or [1,0] of a log.
        \[[ ]*+[\d.]++\] (?=[ \t:=]*+[-\w<] | [ ]++\[(?![\d.]++\])) | \[[\d,]++\][:<] )
    (?:\[\s*+){{1,40}}+ (?:  # A list, known by its first or second element.
        {_VALUE}(?:[\s,\]]|/\d+,|\(|\Z) | ["'\](] | [\w.]{{0,40}}{_CALL} | \Z
        | [^\[\]\n]{{0,40}},[ ]{_VALUE}[,\]] )
    | ^[ \t]*+(?:\w++[ ]*+=[ ]*+)?(?P<tuple>\()\(*+{_VALUE},
    | (?:{_CALL}|\b(?:numpy|value)=[ ]?(?={_VALUE}[)>])) (?P<scalar>{_VALUE})""",
    re.I | re.M | re.X,
)
# A line of bare numbers, or one whose first or last cell is a number.
_ROW = re.compile(
    r"^[ \t]*+[-+.]?\d(?:[-+.\deE,;| \t]*+$|[\d.]*+[,;|\t][^ ].*)|[,;|\t][-+]?[\d.]++$"
    r"|^[ \t]*+[-+]?(?:nan|inf)\s*?$",
    re.M,
)
# Such as device='cuda:0' or grad_fn=<AddBackward0>.
_KEYWORD = re.compile(r"\b\w{1,20}=(\w*\([^()]{0,200}\)|<[^<>]{0,200}>|'[^']{0,200}'|[\w.]+)")
_DTYPE = re.compile(r"dtype[=:] ?(?:dtype\(|<dtype: )?['\"]?(?:\w+\.)*(\w+)|\.(b?float16)\(")


def holds_a_list(head: str) -> bool:
    """Rows of numbers make it a table, whose titles may mention a list such as [0, 1]."""
    head = _SHAPE.sub("", head[: 1 << 16])
    if not (start := _START.search(head)):
        return False
    lead = head[: start.start()].rpartition("\n")[2].strip()
    is_mentioned = start[0][0] == "[" and lead and not lead.endswith(("(", "="))
    return not is_mentioned or not _ROW.search(re.sub(r"\[[^\]]*\]?", "[]", head))


def _list_end(text: str, start: int, place: str) -> int:
    depth = 0
    for mark in re.compile(r"[\[(\])]").finditer(text, start):
        depth += 1 if mark[0] in "[(" else -1
        if not depth:
            return mark.end()
    raise InputError(f"{place} is truncated: a bracket is never closed.")


def _without_prefixes(body: str, lead: str) -> str:
    """Takes from each later line the words that also begin the first, whatever their digits."""
    # A bare number could be taken for an element, so it begins no prefix.
    if re.match(r"\s*[\d.]{1,9}\s", lead):
        return body
    words = re.split(r"\s+|(?<=\D:)", lead.strip())[:20]
    # Each word is optional, and is taken only after those before it.
    pattern = ""
    for word in filter(None, reversed(words)):
        # The digits of a rank or a time may vary in count, but not those of a date or a number.
        digits = r"\d+" if re.search(r"[^-\d.]", word) else r"\d"
        alike = digits.join(re.split(digits, re.escape(word)))
        pattern = rf"(?:[ \t]*+{alike}(?:(?<=:)|(?![\w.,\]])){pattern})?"
    return re.sub("\n" + pattern, "\n", body) if pattern else body


def _without_calls(body: str) -> str:
    """np.float32(0.9) is 0.9, and a tuple is a list."""
    body = re.sub(r",\s*+" + _KEYWORD.pattern, "", body.replace("nan(ind)", "nan"))
    body, calls = re.subn(r"\b[A-Za-z_][\w.]{0,40}\(", "", body)
    return body.replace(")", "" if calls else "]").replace("(", "[")


def _take_apart(text: str, place: str) -> tuple[list[str], str]:
    """The lists, and the text around them."""
    bodies, around, end = [], [], 0
    while match := _START.search(text, end):
        start = max(match.start(), match.start("tuple"), match.start("scalar"))
        around.append(text[end:start])
        end = match.end() if match["scalar"] else _list_end(text, start, place)
        if "\n" in (body := text[start:end]):
            body = _without_prefixes(body, text[text.rfind("\n", 0, start) + 1 : start])
        bodies.append(_without_calls(body) if "(" in body else body)
    return bodies, "\n".join([*around, text[end:]])


def _read_as_printed(data: str, fmt: Format, request: Request) -> Tensor:
    """Reads each decimal as the value of its format that prints so."""
    tensor = read_list(data, Request(request.path, ReadOptions(fmt), as_integers=True))
    # Some printers drop trailing zeros, so the longest fraction tells the precision.
    decimals = {len(match[1]) for match in re.finditer(r"\.(\d*)", data)} or {0}
    # Exact values without padding, such as 0.5 and 1.25, were not cut short.
    is_cut = bool(re.search(r"\.\d++(?<=\d0)", data))
    ambiguous, spool = 0, Spool()
    tokens = (match[0] for match in ELEMENT.finditer(data))
    for printed in tensor.chunks():
        cells = list(islice(tokens, printed.size))
        values, fits, is_shared = values_that_print(cells, printed, fmt, max(decimals))
        if not fits.all():
            problem = f"no value of {fmt.name} prints as {quoted(cells[fits.argmin()])}"
            raise InputError(f"{request.place}: {problem}. To have it rounded, remove the dtype.")
        is_cut |= not same_values(values, printed).all()
        ambiguous += int(is_shared.sum())
        spool.append(to_bits(values, fmt))
    if is_cut and ambiguous:
        doubt = f"the digits of {ambiguous:,} of its elements fit several values of {fmt.name}"
        request.note(f"{doubt}, and the nearest is taken. Use set_printoptions(precision=10).")
    elif is_cut and fmt is not F32:
        request.note(f"read as the values of {fmt.name} that print so.")
    # One decimal is how 0.9 is typed, and no printer's precision.
    is_fixed = min(decimals) == max(decimals) > 1 and not re.search(r"[\d.][eE]", data)
    uncertainty = 10.0 ** -max(decimals) / 2 if is_cut and ambiguous and is_fixed else 0.0
    read = spool.reader(0, element_of(fmt).storage)
    return replace(tensor, element=element_of(fmt), read=read, uncertainty=uncertainty)


def _skip_wrapper(wrapper: str, request: Request) -> None:
    """Numbers around the lists get a note, or a refusal if they look like data."""
    lines = re.sub(r"[(,:]\s*+" + _KEYWORD.pattern, "", wrapper).split("\n")
    numbered = [line.strip() for line in lines if re.search(r"(?<![\w.])(?<!\w:)\d", line)]
    skip_text(request, "the text around the list", numbered)
    if (stray := _ROW.search(wrapper)) or wrapper.count("]") > wrapper.count("["):
        what = quoted(stray[0].strip()) if stray else "a ]"
        raise InputError(f"{request.place} has {what} outside its list. Keep only whole lists.")


def _stated_dtype(text: str, lists: int, place: str) -> str:
    """The dtype that every list has, or "" if none is stated."""
    named = _DTYPE.findall(text) if "dtype" in text or "float16" in text else []
    dtypes = {"".join(groups).lower() for groups in named}
    if len(dtypes) > 1 or 0 < len(named) < lists:
        raise InputError(f"{place} holds several lists of unlike dtypes. Keep one.")
    # A bare float is Python's, which is a double.
    return next(iter(dtypes - {"float"}), "")


def read_printed(text: str, request: Request) -> Tensor:
    bodies, wrapper = _take_apart(_SHAPE.sub("", text), request.place)
    data = bodies[0] if len(bodies) == 1 and bodies[0][0] == "[" else f"[{', '.join(bodies)}]"
    _skip_wrapper(wrapper, request)
    dtype = _stated_dtype(text, len(bodies), request.place)
    if len(bodies) > 1:
        request.note(f"its {len(bodies):,} tensors are read as one, stacked on a new first axis.")
    fmt = find_format(dtype)
    if fmt and fmt in FLOAT_FORMATS:
        return _read_as_printed(data, fmt, request)
    tensor = read_list(data, request)
    own, is_decimal = request.options.fmt, tensor.element.name == "text"
    if request.options.is_judged and is_decimal and not dtype and not tensor.is_exact_in(own):
        with suppress(InputError):
            return _read_as_printed(data, own, request) if own in FLOAT_FORMATS else tensor
    if dtype in ELEMENTS and not request.bits_of and not request.as_integers:
        refuse_if_ambiguous(replace(tensor, element=ELEMENTS[dtype]), request.options.fmt)
    return tensor
