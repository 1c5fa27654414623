"""Checks that the text around printed lists neither holds values nor changes those of the lists."""

import re
from collections.abc import Iterator

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.files.text.labels import check_order, keep_labels
from bf16cli.files.text.skipping import (
    FEWER_DIGITS,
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
_CALLED = re.compile(r"(?<![\w.])[\w.]++\((?=(?:[^()\0=]{0,200},|\s*+input=)?\s*+\0)")
# A comment or a rule of dashes is no operator.
_OPERATED_ON = re.compile(
    rf"{_OPERATOR}(?<!//|\*/|--)=?[ \t\r]*+\0"
    rf"|\0[ \t]*+(?:(?!/\*){_OPERATOR}|[<>=!]=|[<>] *+[\w\r\0])|\0(?:\.\w|[\[\r\0])"
    # A formula may run on over a line break.
    rf"|{_OPERATOR}(?<!\S.)[ ]*+\n\s*+\0|\0[ ]*+\n\s*+(?:{_OPERATOR}[ ]|\.[A-Za-z])"
)
_COMMENT = re.compile(r"^[ \t]*+(?:#|//)[^\0]*+$|(?:[ \t]#|//)[^\0]*+$|/\*[^\0]{0,400}?\*/")
# Any digit but that of a name, of a device such as cuda:0, or of gdb's $1.
_NOTED = re.compile(r"(?<![\w.$])(?<!cuda:)(?<![cgt]pu:)\.?\d")
_ONE_TENSOR = "Keep only the values, or put # before a line that is not data."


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


def _line(text: str, number: int) -> str:
    return text.split("\n", number)[number - 1]


def _line_of_an_operation(wrapper: str) -> int | None:
    wrapper = _HARMLESS_METHOD.sub("", _LOG_DASH.sub("", wrapper) if " - " in wrapper else wrapper)
    for layer in _ever_less_wrapped(wrapper):
        calls = (call for call in _CALLED.finditer(layer) if not re.match(CONSTRUCTOR, call[0]))
        if found := _OPERATED_ON.search(layer) or next(calls, None):
            return _breaks(layer[: found.start()]) + 1
    return None


def _refuse_operations(wrapper: str, text: str, request: ReadRequest) -> None:
    # A log repeats a few forms many times, so those are searched first.
    forms = ")\n".join(dict.fromkeys(wrapper.translate(FEWER_DIGITS).split(")\n")))
    if _line_of_an_operation(forms) and (line := _line_of_an_operation(wrapper)):
        raise InputError(
            f"{request.place}, line {line}: the operation on the list in"
            f" {quoted(_line(text, line).strip())} would be left out."
            " Print its result, or keep only the list."
        )


def _would_lose_a_value(
    line: str, is_footer: bool, may_be_indexes: bool, request: ReadRequest
) -> bool:
    code = _COMMENT.sub("", line).replace("\r", "")
    before, _, after = ("", "", code) if is_footer else code.partition(LIST)
    refuse_factor(request, [before.strip(), after.strip()])
    is_label = not may_be_indexes and not holds_a_value(before, request)
    return bool(ROW.search(before)) or holds_a_number(after if is_label else f"{before} {after}")


def _keep_labels(wrapper: str, request: ReadRequest) -> None:
    """The labels are what is left without comments, and without the calls that hold the lists."""
    *_, bare = _ever_less_wrapped(_HARMLESS_METHOD.sub("", wrapper))
    lines = [_COMMENT.sub("", line) for line in bare.replace("\r", "").split("\n")]
    keep_labels(request, "\n".join(lines).replace(LIST, " "), is_title=bare.count(LIST) == 1)
    # A list's label is the last line of text before it.
    before = "\n".join(lines).split(LIST)[:-1]
    check_order(request, [text.rstrip().rpartition("\n")[2] for text in before])


def skip_wrapper(wrapper: str, text: str, may_be_indexes: bool, request: ReadRequest) -> None:
    """Whole numbers before a list are labels, unless the lists could be their indexes."""
    labels, is_numbered, last = [], dict[tuple[str, bool], bool](), wrapper.rfind(LIST)
    for match in re.finditer(r".+", wrapper):
        line, is_footer = match[0], match.start() > last
        if (form := (line.translate(FEWER_DIGITS), is_footer)) not in is_numbered:
            if _would_lose_a_value(line, is_footer, may_be_indexes, request):
                # A list of several lines has one line before it, and another after it.
                is_after = holds_a_number(line.partition(LIST)[2])
                number = _breaks(wrapper[: match.end() if is_after else match.start()]) + 1
                raise left_out(request, f"line {number}", _line(text, number), _ONE_TENSOR)
            is_numbered[form] = bool(_NOTED.search(line))
        if is_numbered[form]:
            labels.append(line.replace("\r", "").replace(LIST, "[...]"))
    if any(wrapper.count(closing) > wrapper.count(opening) for opening, closing in ("[]", "{}")):
        raise InputError(f"{request.place} closes a bracket outside its list. {_ONE_TENSOR}")
    _refuse_operations(wrapper, text, request)
    if request.options.is_compared or (labels and not request.options.skips_missing):
        _keep_labels(wrapper, request)
    note_skipped(request, "the text around the list", labels)
