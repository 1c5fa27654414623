"""Numbers in brackets: JSON lists, and pasted tensor([...]) or array([...])."""

import re
from collections.abc import Iterator
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.numbers import Cells, Numbers
from bf16cli.files.text.spooling import CellSpool
from bf16cli.files.text.words import choose_words
from bf16cli.tensors.tensor import MAX_RANK, Source
from bf16cli.text import quoted

_CALL = r"(\w+\.)*([Tt]ensor|[Aa]rray|b?float[0-9]+)\("
_VALUE = r"[-+\N{MINUS SIGN}]?(\.?[0-9]|(?i:nan|inf|true|false|null|none))"
_START = re.compile(
    rf"^[ \t]*(\w+ *= *)?({_CALL}|\[[\[\s]*(\"|'?{_VALUE}|{_CALL}|\]|\Z)|\({_VALUE}[^()]*,)", re.M
)
_KEYWORD = re.compile(r"\b[a-z_]{1,20}=(\([^()]{0,200}\)|<[^<>]{0,200}>|'[^']{0,200}'|[\w.]+)")
_WRAPPER = re.compile(r"\b[A-Za-z_][\w.]{0,40}\(|[()]")
_BRACKET = re.compile(r"[\[\]]")
_GAP = re.compile(r"[\s,]")
_BATCH = 1 << 16
_WINDOW = 1 << 20


def find_start(head: str) -> int | None:
    """Where a list begins, if only a title or comments stand above it."""
    start = _START.search(head[:_BATCH])
    if start is None or re.search(r"^\s*[-+.]?[0-9]", head[: start.start()], re.M):
        return None
    return start.start()


def _windows(text: str, start: int, stop: int) -> Iterator[list[str]]:
    """The tokens of a stretch without brackets, a bounded number at a time."""
    while start < stop:
        gap = _GAP.search(text, min(start + _WINDOW, stop), stop)
        end = gap.end() if gap else stop
        yield text[start:end].replace(",", " ").split()
        start = end


class _Nesting:
    """Follows the brackets, and holds every list at one depth to one length."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.open = [0]
        self.lengths: dict[int, int] = {}
        self.value_depth: int | None = None

    def values(self, count: int) -> None:
        if count and self.value_depth not in (None, len(self.open)):
            raise InputError(f"{self.place} is ragged: it mixes numbers and lists at one depth.")
        self.value_depth = len(self.open) if count else self.value_depth
        self.open[-1] += count

    def bracket(self, mark: str) -> None:
        if mark == "[":
            self.open[-1] += 1
            self.open.append(0)
            if len(self.open) > MAX_RANK + 1:
                raise InputError(
                    f"{self.place} is nested over {MAX_RANK} deep, which is the limit."
                )
            return
        if len(self.open) == 1:
            raise InputError(f"{self.place} has a ] that closes nothing.")
        length = self.open.pop()
        expected = self.lengths.setdefault(len(self.open), length)
        if length != expected:
            raise InputError(
                f"{self.place} is ragged: a list of {length} follows one of {expected}."
            )

    def shape(self) -> tuple[int, ...]:
        if len(self.open) > 1:
            raise InputError(f"{self.place} is truncated: a [ is never closed.")
        if self.value_depth is not None and self.value_depth <= len(self.lengths):
            raise InputError(f"{self.place} is ragged: it mixes numbers and lists at one depth.")
        inner = tuple(self.lengths[depth] for depth in sorted(self.lengths))
        return inner if self.open[0] == 1 and inner else (self.open[0], *inner)


def _bare(text: str, request: Request) -> str:
    """The text with only brackets, commas and values left."""
    if "..." in text or "\N{HORIZONTAL ELLIPSIS}" in text:
        raise InputError(
            f"{request.place} has values left out as '...'. Print them all, with"
            " set_printoptions(threshold=sys.maxsize), or save the tensor to a file."
        )
    if "tensor(" in text and "." in text:
        request.note("PyTorch prints about four decimals, so these may not be the stored values.")
    if re.search(r"[\[,]\s*+,", text):
        raise InputError(f"{request.place} has an empty element between two commas.")
    if any("," in cell[0] for cell in re.finditer(r'"[^"]*"', text)):
        raise InputError(f"{request.place} has commas inside quotes. Use a decimal point.")
    text = re.sub(r"^\s*\w+ *= *", "", text).replace("nan(ind)", "nan").rstrip().removesuffix("```")
    if "(" in text:
        text = _WRAPPER.sub(" ", _KEYWORD.sub(" ", text) if "=" in text else text)
    return text.replace('"', " ").replace("'", " ")


def read_list(text: str, request: Request) -> Source:
    text = _bare(text, request)
    sample = _BRACKET.sub(" ", text[:_BATCH]).replace(",", " ").split()[:1000]
    cells: Cells = choose_words(sample, request, in_brackets=True) or Numbers(request.options.fmt)
    spool, nesting, pending = CellSpool(cells, request), _Nesting(request.place), list[str]()
    start = 0
    for bracket in _BRACKET.finditer(text + "]"):
        for tokens in _windows(text, start, bracket.start()):
            if tokens and len(nesting.open) == 1 and nesting.lengths:
                raise InputError(f"{request.place} has {quoted(tokens[0])} after its list.")
            nesting.values(len(tokens))
            pending += tokens
            if len(pending) > _BATCH:
                spool.add_elements(pending)
                pending.clear()
        if bracket.start() < len(text):
            nesting.bracket(bracket[0])
        start = bracket.end()
    spool.add_elements(pending)
    shape = nesting.shape()
    return Source([replace(spool.flat(), shape=shape, has_shape=len(shape) > 1)])
