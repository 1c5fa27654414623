"""Printed tensors and C initialisers: finds each list, and takes its dtype from its wrapper."""

import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from bf16cli.errors import InputError
from bf16cli.files.request import ReadOptions, ReadRequest
from bf16cli.files.text.lists import ELEMENT, read_list, refuse_indexes, shape_of
from bf16cli.files.text.skipping import note_skipped
from bf16cli.files.text.words import COMMENT
from bf16cli.files.text.wrapper import CONSTRUCTOR, ROW, placeholder, skip_wrapper
from bf16cli.formats.decimals import values_that_print
from bf16cli.formats.elements import F32, FLOAT_FORMATS, Format, find_format
from bf16cli.formats.encoding import same_values, to_bits
from bf16cli.tensors.storage import Spool
from bf16cli.tensors.tensor import ELEMENTS, Element, Tensor, element_of
from bf16cli.text import quoted

_VALUE = r"[-+\N{MINUS SIGN}]?(?:\.?\d[\w.]*+(?:[-+]\d++)?|nan|inf(?:inity)?|true|false|null|none)"
_CALL = r"(?:tensor|array|float\d\w{0,20})\("
_SHAPE = re.compile(r"\b(?:[sS]hape|[sS]ize|strides?)[^\w\n]{0,4}[\[(][\d, ]*+[\])]")
# The sizes of an array in C, as in x[2][3] = {.
_DECLARED_SIZES = re.compile(r"(?:\[\w{0,40}\] ?){1,32}+(?=\s*+=\s*+\{)")
# Where data begins: a list, a tuple, or the one number of a scalar tensor.
_START = re.compile(
    rf"""(?<![\w\]]) (?!  # No list, but the [0] or [1,0] of a log.
        \[[ ]*+[\d.]++\] (?=[ \t:=]*+[-\w<] | [ ]++\[(?![\d.]++\])) | \[[\d,]++\][:<] )
    (?:\[\s*+){{1,40}}+ (?:  # A list, known by its first or second element.
        {_VALUE}(?:[\s,\]]|/\d+,|\(|\Z) | ["'\](] | [\w.]{{0,40}}{_CALL} | \Z
        | [^\[\]\n]{{0,40}},[ ]{_VALUE}[,\]] )
    | (?:(?<!\w)|(?=\{{[^{{}}\n]{{0,40}}\.))  # In braces. Not the sizes of CPUFloatType{{2,3}}.
        (?:\{{(?:\s|//.*+|/\*.{{0,400}}?\*/)*+){{1,40}}+ {_VALUE}(?:[,}}]|\s++[^=:]|\Z)
    | ^[ \t]*+(?:\w++[ ]*+=[ ]*+)?(?P<tuple>\()\(*+{_VALUE},
    | (?:{_CALL}|\b(?:numpy|value)=[ ]?(?={_VALUE}[)>])) (?P<scalar>{_VALUE})""",
    re.I | re.M | re.X,
)
# Such as device='cuda:0' or grad_fn=<AddBackward0>. One whose value is a number is not among them.
_KEYWORD = re.compile(
    r",\s*+\w{1,20}=(\w*\([^()]{0,200}\)|<[^<>]{0,200}>|'[^']{0,200}'|[A-Za-z][\w.]*)"
)
_REST_OF_CALL = re.compile(r"\A(?=,)(?:.*,[ \t]*\n)++.*")
_DTYPE = re.compile(
    r"dtype[=:] ?(?:dtype\(|<dtype: )?['\"]?(?:\w+\.)*(\w+)|\.(b?float16)\(|\b(u?int(?:8|16))_t\b"
)
_SAMPLE_CHARACTERS = 2048
_OCTAL = re.compile(r"[{,\s][-+]?(0++[1-9]\d*+)[uUlL]*+\s*+[,}]")
_NOT_WHOLE = re.compile(r"[^-+\d\s,\[\]]")
_FLOAT_TYPE = re.compile(r"float|double|half", re.I)


def _without_sizes(text: str) -> str:
    """A shape or a declared size is no data. Each line keeps its number."""
    return _SHAPE.sub("", _DECLARED_SIZES.sub("", text) if "{" in text else text)


def holds_a_list(head: str) -> bool:
    """Rows of numbers make it a table, whose titles may mention a list such as [0, 1]."""
    head = _without_sizes(head[: 1 << 16])
    if not (start := _START.search(head)):
        return False
    lead = head[: start.start()].rpartition("\n")[2].strip()
    is_mentioned = start[0][0] in "[{" and lead and not lead.endswith(("(", "="))
    return not is_mentioned or not ROW.search(re.sub(r"[\[{][^\]}]*[\]}]?", "[]", head))


def _list_end(text: str, start: int, place: str) -> int:
    depth = 0
    for mark in re.compile(r"[\[({\])}]").finditer(text, start):
        depth += 1 if mark[0] in "[({" else -1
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


def _without_calls(body: str, place: str) -> str:
    """np.float32(0.9) is 0.9, and a tuple is a list."""
    body = _KEYWORD.sub("", re.sub(r"nan\((?:ind|0x\w++)\)", "nan", body))
    body, calls = re.subn(CONSTRUCTOR, "", body)
    if other := re.search(r"(?<![\w.])[\w.]++\(", body):
        problem = f"the call {quoted(other[0])} in its list would be left out"
        raise InputError(f"{place}: {problem}. Print its result.")
    return body.replace(")", "" if calls else "]").replace("(", "[")


def _in_brackets(body: str, request: ReadRequest) -> str:
    """The list without comments, calls, braces, or the u that ends an unsigned word in C."""
    if "#" in body or "/" in body:
        note_skipped(
            request, "as a comment", filter(re.compile(r"\d").search, COMMENT.findall(body))
        )
        body = COMMENT.sub(" ", body)
    if body[0] == "{":
        if octal := _OCTAL.search(body):
            problem = f"{quoted(octal[1])} begins with 0, which makes it octal in C"
            raise InputError(f"{request.place}: {problem}. Write it in decimal, or with 0x.")
        body = re.sub(r"[uU](?<=[\da-fA-F].)\b", "", body).replace("{", "[").replace("}", "]")
    return _without_calls(body, request.place) if "(" in body else body


def _take_apart(text: str, request: ReadRequest) -> tuple[list[str], str]:
    """The lists, and the text around them with a placeholder for each."""
    bodies, around, end, lead = list[str](), [], 0, ""
    while match := _START.search(text, end):
        start = max(match.start(), match.start("tuple"), match.start("scalar"))
        around.append(text[end:start])
        # Only the first list of a line stands behind the prefix of a log.
        if not bodies or "\n" in around[-1]:
            lead = around[-1].rpartition("\n")[2]
        end = match.end() if match["scalar"] else _list_end(text, start, request.place)
        around.append(placeholder(body := text[start:end]))
        bodies.append(
            _in_brackets(_without_prefixes(body, lead) if "\n" in body else body, request)
        )
    # The call around the last list may end on a later line, which has the prefix too.
    rest = _REST_OF_CALL.sub(lambda call: _without_prefixes(call[0], lead), text[end:], count=1)
    return bodies, "".join([*around, rest])


def _read_as_printed(data: str, fmt: Format, request: ReadRequest) -> Tensor:
    """Reads each decimal as the value of its format that prints so."""
    tensor = read_list(data, ReadRequest(request.path, ReadOptions(fmt), as_integers=True))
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
    tensor = replace(tensor, element=element_of(fmt), read=read, is_written_whole=False)
    return replace(tensor, uncertainty=uncertainty, lacks_bf16=True)


def _refuse_missing_elements(text: str, count: int, place: str) -> None:
    """C fills an array with zeros where its initialiser ends early."""
    sizes = [re.findall(r"\[(\w*)\]", found) for found in _DECLARED_SIZES.findall(text)]
    if all(size.isdecimal() for each in sizes for size in each):
        declared = sum(math.prod(map(int, each)) for each in sizes)
        if declared > count:
            problem = f"declares {declared:,} elements, but lists {count:,}"
            raise InputError(f"{place} {problem}. List them all, or remove the size.")


def _stated_dtype(text: str, lists: int, place: str) -> str:
    """The dtype that every list has, or "" if none is stated."""
    named = _DTYPE.findall(text) if any(word in text for word in ("dtype", "t16", "t8_t")) else []
    dtypes = {"".join(groups).lower() for groups in named}
    if len(dtypes) > 1 or 0 < len(named) < lists:
        raise InputError(f"{place} holds several lists of unlike dtypes. Keep one.")
    # A bare float is Python's, which is a double.
    return next(iter(dtypes - {"float"}), "")


def _integer_type(bodies: list[str], dtype: str, text: str, place: str) -> Element | None:
    """Libraries print a tensor of floats with decimal points, or else with its dtype."""
    if dtype:
        is_integer = re.fullmatch(r"u?int\d*|long", dtype)
        return ELEMENTS.get(dtype, ELEMENTS["int64"]) if is_integer else None
    are_whole = {not _NOT_WHOLE.search(body) for body in bodies}
    if True not in are_whole or _FLOAT_TYPE.search(text):
        return None
    if not re.search(r"(?:tensor|array)\(", text, re.I) or not re.search(r"\d", bodies[0]):
        return None
    if False in are_whole:
        raise InputError(f"{place} holds a tensor of integers beside one of floats. Keep one.")
    return ELEMENTS["int64"]


def read_printed(text: str, request: ReadRequest) -> Tensor:
    bodies, wrapper = _take_apart(_without_sizes(text), request)
    data = bodies[0] if len(bodies) == 1 and bodies[0][0] == "[" else f"[{', '.join(bodies)}]"
    if re.search(r"\(\d++,[\d, ]*+\)", wrapper):  # As print(x, x.shape) writes it.
        wrapper = wrapper.replace(str(shape_of(data, request.place)), "")
    # Such as the [0, 1] of "3 at [0, 1]".
    may_be_indexes = not re.search(r"[^\d\s,\[\]]", data) and not re.search(r"\w\(|\{", text)
    skip_wrapper(wrapper, text, may_be_indexes, request)
    if "{" in text:
        _refuse_missing_elements(text, sum(1 for _ in ELEMENT.finditer(data)), request.place)
    dtype = _stated_dtype(text, len(bodies), request.place)
    if len(bodies) > 1:
        request.note(f"its {len(bodies):,} tensors are read as one, stacked on a new first axis.")
    fmt = find_format(dtype)
    if fmt and fmt in FLOAT_FORMATS:
        return _read_as_printed(data, fmt, request)
    integers = _integer_type(bodies, dtype, text, request.place)
    tensor = read_list(data, request, "16" in dtype or "32" in dtype, integers)
    refuse_indexes(ELEMENT.findall(data[:_SAMPLE_CHARACTERS]), tensor.shape, request)
    own, is_decimal = request.options.fmt, tensor.element.name == "text"
    may_be_cut = is_decimal and not dtype and not tensor.is_written_whole
    if request.options.is_judged and may_be_cut and not tensor.is_exact_in(own):
        with suppress(InputError):
            return _read_as_printed(data, own, request) if own in FLOAT_FORMATS else tensor
    return tensor
