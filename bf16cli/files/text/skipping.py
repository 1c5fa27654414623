"""The rule for text beside the values: a label is skipped with a note, and a value is refused."""

import re
from collections.abc import Iterable

from bf16cli.errors import InputError
from bf16cli.files.request import ReadRequest
from bf16cli.text import listed, quoted

_SHOWN = 6
# A common factor, such as "1.0e+03 *" or "x 10^3". With a number on each side, 2 x 3 is a shape.
FACTOR = re.compile(
    r"(?<![\w*])([\d.][-+\d.eE]{0,20} ?[*\xd7]$|(?<!\d )([*\xd7] ?\d|x ?1[eE]|x ?10+\^|x10+\b))"
)
# Digits that are no quantity, each with what tells it from one.
_NO_QUANTITY = re.compile(
    r"""(?<![\d.])(?:\d\d?:\d\d:\d\d(?:[.,]\d++)?|[0-2]\d:\d\d)(?![\d.])  # A time of day
    | (?<![\d.])\d{1,4}([-/.])\d\d?\1\d{1,4}(?![\d.])  # A date or a version
    | ^\[[ ]*+\d++\.\d{6}\] | ^\W?1\d{9}\.\d++  # The seconds that begin a line of a log
    | (?:(?<=[a-z]{2}-)|(?<=[a-df-z]-))\d[\d.]*+  # llama-3.1, but not the exponent e-3
    | (?<![\w.])(?:cuda|[cgntx]pu|mps|xla):\d++  # A device
    | ^\$\d++(?=[ ]=) | ^(?:In[ ]|Out)\[\d++\]:  # The prompts of gdb and IPython""",
    re.I | re.X,
)
# Neither matches the digits of a name such as float32, and the second not 0.1.weight.
_ANY_NUMBER = re.compile(r"(?<![\w.])(?:\.?\d|(?:nan|NaN|inf|Inf|Infinity)\b)")
_NO_WHOLE_NUMBER = re.compile(
    r"(?<![\w.])(?:\d*+\.\d++(?!\.[A-Za-z])|\d++\.?[eE][-+]?\d|0[xX]\w|(?:nan|NaN|inf|Inf|Infinity)\b)"
)
_NAME_WITH_DIGITS = re.compile(r"(?<![\w.])(?=[\w.]*[^\W\d])(?=[\w.]*\d)[\w.]++")
# As in "count = 3", but not in "step=3:", "(pid=7)" or "train.py:12".
_STATED_NUMBER = re.compile(r"(?:=|(?<!\.py):)\s*+[-+]?\d++(?![:)\]])")
# No rule tells these digits apart, so lines that differ only in them are checked once.
FEWER_DIGITS = str.maketrans("456789", "333333")


def forms_of(lines: Iterable[str]) -> set[str]:
    return set("\0".join(lines).translate(FEWER_DIGITS).split("\0"))


def without_names(text: str) -> str:
    """The text without the digits of dates, of devices and of names such as fc1 or 0.weight."""
    return _NAME_WITH_DIGITS.sub("", _NO_QUANTITY.sub("", text))


def holds_a_number(text: str) -> bool:
    return bool(_ANY_NUMBER.search(text) and _ANY_NUMBER.search(_NO_QUANTITY.sub("", text)))


def holds_a_value(text: str, request: ReadRequest) -> bool:
    """Whether text before the values has a number that is no label, as the 3 of "step 3" is."""
    text = _NO_QUANTITY.sub("", text)
    is_stated = request.options.is_compared and _STATED_NUMBER.search(text)
    return bool(is_stated or _NO_WHOLE_NUMBER.search(text))


def left_out(request: ReadRequest, where: str, text: str, advice: str) -> InputError:
    problem = f"a number in {quoted(text.strip(), 80)} would be left out"
    return InputError(f"{request.place}, {where}: {problem}. {advice}")


def refuse_factor(request: ReadRequest, lines: Iterable[str]) -> None:
    if factor := next(filter(FACTOR.search, lines), None):
        advice = "Print the values in full, or remove it to read them as they stand."
        raise InputError(f"{request.place}: {quoted(factor)} looks like a factor. {advice}")


def note_skipped(request: ReadRequest, what: str, pieces: Iterable[str]) -> None:
    """Pieces with digits come first, and are quoted so that their first number shows."""
    digit = re.compile(r"\d")
    if ordered := sorted(pieces, key=lambda piece: not digit.search(piece)):
        first = (re.sub(r"^\D+(\D{40}\d)", r"...\1", piece.strip()) for piece in ordered[:_SHOWN])
        ordered[:_SHOWN] = [quoted(piece, 80) for piece in first]
        request.note(f"skipped {what}: {listed(ordered, _SHOWN)}.")
