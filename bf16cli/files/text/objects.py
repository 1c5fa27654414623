"""JSON objects: lists by name, records and JSON Lines.

The json module would make an object of every number, at twenty times the size of the text.
So this only follows the keys, and gathers the text under each name for the list reader.
"""

import io
import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from bf16cli.errors import InputError
from bf16cli.files.request import Request
from bf16cli.files.text.lists import list_end, read_list
from bf16cli.files.text.numbers import MISSING
from bf16cli.files.text.spooling import note_skipped, without_gaps
from bf16cli.formats.parsing import try_number
from bf16cli.tensors.tensor import MAX_RANK, MAX_TENSORS, Tensor

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_KEY = re.compile(rf"\s*+({_STRING})\s*+:")
_VALUE = re.compile(rf"\s*+(?:(\{{|\[(?=\s*+\{{))|(\[)|({_STRING}|[-+.\w]++))")
_AFTER = re.compile(r"\s*+,?\s*+([\]}]|\Z)|\s*+,")
COMMENTS = re.compile(r"\s*+((?:#|//|```).*\s*+)*+")
_MAX_CELLS = 100 * MAX_TENSORS


@dataclass
class _Column:
    # The list of records that it runs through. None is the file, whose lines may be records.
    owner: str | None
    count: int = 0
    text: io.BytesIO = field(default_factory=io.BytesIO)


class Document:
    def __init__(self, text: str, place: str) -> None:
        self._text, self._place, self._gaps = text, place, 0
        self._records, self.columns = Counter[str | None](), dict[str, _Column]()
        self.weight_map: object = None
        gap, self.comments = self._expect(COMMENTS, 0), list[str]()
        while True:
            self.comments += re.findall(r"(?m)^(?=.*\d).+", gap[0]) if gap[1] else []
            if gap.end() == len(text):
                break
            self._records[None] += 1
            gap = self._expect(COMMENTS, self._walk(gap.end(), "", None, 0))

    def _expect(self, pattern: re.Pattern[str], position: int) -> re.Match[str]:
        if match := pattern.match(self._text, position):
            return match
        line = self._text.count("\n", 0, position) + 1
        raise InputError(f"{self._place}, line {line}: this is not JSON.")

    def _walk(self, position: int, name: str, owner: str | None, depth: int) -> int:
        """Files the value at `position` under its name, and returns where it ends."""
        value = self._expect(_VALUE, position)
        if not value[1]:
            end = list_end(self._text, value.start(2), self._place) if value[2] else value.end()
            self._add(name, owner, value[3] or self._text[value.start(2) : end])
            return end
        if depth >= MAX_RANK:
            raise InputError(f"{self._place} is nested over {MAX_RANK} deep, which is the limit.")
        after, position = _AFTER.match(self._text, value.end()), value.end()
        while not after or after[1] is None:
            key = ""
            if value[1] == "{":
                match = self._expect(_KEY, position)
                key, position = match[1][1:-1], match.end()
                key = json.loads(match[1]) if "\\" in key else key
            # Keys 0, 1, 2 are the index of a column.
            if value[1] == "[" or (key.isdecimal() and self._expect(_VALUE, position)[1] != "{"):
                self._records[name] += 1
                end = self._walk(position, name, name, depth + 1)
            elif key == "weight_map" and not depth:
                start = len(self._text) - len(self._text[position:].lstrip())
                self.weight_map, end = json.JSONDecoder().raw_decode(self._text, start)
            else:
                end = self._walk(position, f"{name}.{key}" if name else key, owner, depth + 1)
            after = self._expect(_AFTER, end)
            position = after.end()
        if not after[1]:
            raise InputError(
                f"{self._place} is not JSON: it is truncated before a closing bracket."
            )
        return after.end()

    def _add(self, name: str, owner: str | None, text: str) -> None:
        column = self.columns.get(name) or self.columns.setdefault(name, _Column(owner))
        gaps = self._records[owner] - 1 - column.count
        self._gaps += gaps
        if gaps < 0 or column.owner != owner:
            raise InputError(f"{self._place} has the key '{name}' twice, or in two shapes.")
        if len(self.columns) > MAX_TENSORS or self._gaps > _MAX_CELLS:
            raise InputError(f"{self._place} has too many different keys.")
        column.text.write(b"null," * gaps + text.encode() + b",")
        column.count += gaps + 1

    def take(self, name: str) -> str:
        """The name's value, or the list of its values if there are records."""
        column = self.columns[name]
        if column.count < self._records[column.owner]:
            self._add(name, column.owner, "null")
        text = self.columns.pop(name).text.getvalue().decode()
        return text[:-1] if column.owner is None and column.count == 1 else f"[{text}]"


def _is_numeric(text: str) -> bool:
    """A number without quotes, or no more strings of words than of numbers."""
    balance = 0
    for cell in re.finditer(rf'{_STRING}|(?!null)[^\s,\[\]"]++|null', text):
        word = cell[0].strip('"')
        if not MISSING.fullmatch(word):
            if word == cell[0]:
                return True
            balance += 1 if try_number(word.replace(",", ".")) else -1
    return balance > 0 or (balance == 0 and text.startswith("["))


def read_object(document: Document, request: Request) -> list[Tensor]:
    names = [request.name] if request.name in document.columns else list(document.columns)
    texts = {name: document.take(name) for name in names if name is not None}
    numeric = [name for name, text in texts.items() if name == request.name or _is_numeric(text)]
    wanted = dict.fromkeys([name for name in numeric if texts[name].startswith("[")] or numeric)
    skipped = [f"{name}: {text[:80]}" for name, text in texts.items() if name not in wanted]
    note_skipped(request, "what is not a list of numbers", skipped + document.comments)
    tensors = []
    for name in wanted:
        part = replace(request, path=f"{request.path}:{name}" if name else request.path, name=None)
        text = texts.pop(name)
        tensor = read_list(text if text.startswith("[") else f"[{text}]", part)
        tensors.append(replace(tensor, name=name or request.place))
    return without_gaps(tensors, request)
