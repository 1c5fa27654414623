"""Checks that the text around printed lists neither holds values nor changes those of the lists."""

import re
from collections.abc import Iterator

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.skipping import (
    holds_a_number,
    holds_a_value,
    left_out,
    note_skipped,
    refuse_factor,
)
from bf16cli.text import quoted

LIST = "\0"
# A call that only holds its values, such as torch.tensor(, DeviceArray( or np.float32(.
CONSTRUCTOR = (
    r"(?<![\w.])(?:\w++\.)*+"
    r"(?i:\w{0,20}(?:tensor|array)|b?float\d{0,3}(?:_\w++)?|u?int\d*+|bool|matrix|parameter"
    r"|constant|variable|series|from_numpy|list|tuple|print)\("
)
# A line of bare numbers, or one whose first or last cell is a number.
ROW = re.compile(
    r"^[ \t]*+[-+.]?\d(?:[-+.\deE,;| \t]*+$|[\d.]*+[,;|\t][^ ].*)|[,;|\t][-+]?[\d.]++$"
    r"|^[ \t]*+[-+]?(?:nan|inf)\s*?$",
    re.M,
)
_ARGUMENTS = r"(?:[^()\0]|\([^()\0]{0,200}+\)){0,400}+"
# A list in a constructor or in parentheses.
_WRAPPED = re.compile(rf"(?:{CONSTRUCTOR}{_ARGUMENTS}|(?<!\w)\(\s*+)\0{_ARGUMENTS}\)")
# These keep the values, or state their dtype.
_HARMLESS_METHOD = re.compile(r"\.(?:cpu|cuda|detach|numpy|tolist|float|double|bfloat16)\(\)")
_OPERATOR = r"[-+*/@^%&~\xd7\xf7\N{MINUS SIGN}]"
# Python's logging is commonly set to put a dash after the level.
_LOG_DASH = re.compile(r"\b(?:DEBUG|INFO|WARN|ERROR|\d\d:\d\d:\d\d)[^\0\n\r]{0,200} - ")
_CALLED = re.compile(r"(?<![\w.])[\w.]++\((?=(?:[^()\0\n=]{0,200},)?[ \t\r]*+\0)")
# A comment or a rule of dashes is no operator.
_OPERATED_ON = re.compile(
    rf"{_OPERATOR}(?<!//|\*/|--)=?[ \t\r]*+\0"
    rf"|\0[ \t]*+(?:(?!/\*){_OPERATOR}|[<>=!]=|[<>] *+[\w\r\0])|\0(?:\.\w|[\[\r\0])"
)
_COMMENT = re.compile(r"^[ \t]*+(?:#|//)[^\0]*+$|(?:[ \t]#|//)[^\0]*+$|/\*[^\0]{0,400}?\*/")
_ONE_TENSOR = "Keep only the lists, or put # before a line that is not data."


def _breaks(text: str) -> int:
    return text.count("\n") + text.count("\r")


def placeholder(text: str) -> str:
    """Stands for a list in the text around it. A carriage return counts each of its line breaks."""
    return "\r" * _breaks(text) + LIST


def _ever_less_wrapped(wrapper: str) -> Iterator[str]:
    """Takes one layer of calls off the lists at a time. Each line keeps its number."""
    # Twice as deep as print(Parameter(tensor(array([1])))).
    for _ in range(8):
        yield wrapper
        wrapper, count = _WRAPPED.subn(lambda call: placeholder(call[0]), wrapper)
        if not count:
            return


def _line_at(wrapper: str, position: int, text: str) -> tuple[str, str]:
    """Where a position of the wrapper lies in the whole text, and that line."""
    above = _breaks(wrapper[:position])
    return f"line {above + 1}", text.split("\n", above + 1)[above]


def _refuse_arithmetic(wrapper: str, text: str, request: Request) -> None:
    wrapper = _HARMLESS_METHOD.sub("", _LOG_DASH.sub("", wrapper) if " - " in wrapper else wrapper)
    for layer in _ever_less_wrapped(wrapper):
        calls = (call for call in _CALLED.finditer(layer) if not re.match(CONSTRUCTOR, call[0]))
        if found := _OPERATED_ON.search(layer) or next(calls, None):
            where, line = _line_at(layer, found.start(), text)
            raise InputError(
                f"{request.place}, {where}: the operation on the list in {quoted(line.strip())}"
                " would be left out. Print its result, or keep only the list."
            )


def skip_wrapper(wrapper: str, text: str, may_be_indexes: bool, request: Request) -> None:
    """Whole numbers before a list are labels, unless the lists could be their indexes."""
    labels, seen, last = [], set(), wrapper.rfind(LIST)
    for match in re.finditer(r".+", wrapper):
        if (line := match[0], is_footer := match.start() > last) in seen:
            continue
        seen.add((line, is_footer))
        code = _COMMENT.sub("", line).replace("\r", "")
        before, _, after = ("", "", code) if is_footer else code.partition(LIST)
        refuse_factor(request, [before.strip(), after.strip()])
        is_label = not may_be_indexes and not holds_a_value(before, request)
        is_stray = ROW.search(before) or holds_a_number(after)
        if is_stray or (holds_a_number(before) and not is_label):
            position = match.end() if holds_a_number(after) else match.start()
            raise left_out(request, *_line_at(wrapper, position, text), _ONE_TENSOR)
        if holds_a_number(line):
            labels.append(" ".join(line.replace(LIST, "[...]").split()))
    if any(wrapper.count(closing) > wrapper.count(opening) for opening, closing in ("[]", "{}")):
        raise InputError(f"{request.place} closes a bracket outside its list. {_ONE_TENSOR}")
    _refuse_arithmetic(wrapper, text, request)
    note_skipped(request, "the text around the list", labels)
