"""Labels that change from row to row say which value is which, so they must agree."""

import re
from collections.abc import Sequence
from itertools import combinations, zip_longest
from statistics import mode

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Labels, ReadRequest
from bf16cli.files.text.skipping import forms_of, without_names
from bf16cli.text import quoted

# What tells only when and where a text was printed.
_OF_THE_RUN = re.compile(
    r"""(?:\d{4}[-/]\d\d[-/]\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d++)?  # A timestamp
    | ^\[[ ]*+\d++\.\d{6}\] | ^\W?1\d{9}\.\d++ | \b(?:cuda|[cgntx]pu|mps|xla):\d++
    | ^\$\d++(?=[ ]=) | ^(?:In[ ]|Out)\[\d++\]:  # The prompts of gdb and IPython""",
    re.M | re.X,
)
# Under a header, a date or a time alone may be the key of its row.
_TIMESTAMP = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d?:\d\d:\d\d(?:[.,]\d++)?")
# What may change the size or sign of all the values, even if it is said only once.
_SCALE = re.compile(
    r"""(?<![a-z])(?:scal(?:e|ing|ed[ ]by)|factor|multiplier|units?|times|divided)(?![a-z]).*
    | (?<![a-z])(?:[nu\xb5\u03bcm]?s|(?:nano|micro|milli)?sec(?:ond)?s?|[kmg]i?b|percent
        |thousands|millions)(?![a-z\d])
    | % | (?<!\S)(?:-|x[ ]?|/[ ]?)\d++(?!\S)""",
    re.I | re.X,
)
_PUNCTUATION = str.maketrans(dict.fromkeys("\t\r\"'`,;:=|()[]{}", " "))
_DIGITS = re.compile(r"[0-9]+")
_ONLY_DIGITS = bytes(code if chr(code) in "0123456789" else ord(" ") for code in range(256))


def keep_labels(request: ReadRequest, text: str, is_title: bool = False) -> None:
    """Remembers skipped text for a comparison, unless the operand names the part that it means.

    A title is any text that stands once for the whole tensor.
    """
    if request.options.is_compared and request.name is None:
        (request.labels.titles if is_title else request.labels.pieces).append(text)


def _first_miscount(labels: list[str]) -> int | None:
    """The first number that changes from a label to the next must go up by one."""
    forms = forms_of(labels)
    if not any(re.search(r"[0-9]", without_names(form)) for form in forms):
        return None
    if any(without_names(form) != form for form in forms):
        labels, forms = [*map(without_names, labels)], {*map(without_names, forms)}
    places, counts = range(len(labels)), {len(_DIGITS.findall(form)) for form in forms}
    kept: Sequence[int] = places
    if len(counts) > 1:  # Labels of another kind, such as a total, stand among the indexes.
        sizes = [len(_DIGITS.findall(label)) for label in labels]
        usual = mode(filter(None, sizes))
        kept = [place for place in places if sizes[place] == usual]
        labels = [labels[place] for place in kept]
    digits = " ".join(labels).encode().translate(_ONLY_DIGITS)
    steps = np.diff(np.fromstring(digits, sep=" ").reshape(len(labels), -1), axis=0)
    if not steps.any():
        return None
    wrong = np.flatnonzero(steps[np.arange(len(steps)), (steps != 0).argmax(axis=1)] != 1)
    return kept[wrong[0] + 1] if wrong.size else None


def check_order(request: ReadRequest, labels: list[str]) -> None:
    """Takes the labels of the next rows or lists, one for each."""
    seen, options = request.labels, request.options
    # Where nothing is paired, the order does not matter.
    if seen.miscount or options.skips_missing or not labels:
        return
    labels, seen.last = [*seen.last, *labels], labels[-1:]
    if place := _first_miscount(labels):
        seen.miscount = (
            f"its indexes do not count up by one: {quoted(labels[place].strip())} follows"
            f" {quoted(labels[place - 1].strip())}"
        )
        if options.is_judged and not options.is_compared:
            raise _miscounted(seen)
        request.note(f"{seen.miscount}. The values are read in the order of the file.")


def _advice(*texts: Labels) -> str:
    has_columns = all(text.has_header for text in texts)
    return "name the column to read, as in FILE:NAME, or " * has_columns + "keep only the values"


def _miscounted(labels: Labels) -> InputError:
    return InputError(
        f"{labels.place}: {labels.miscount}. Values are paired by their order, so sort the lines."
        f" If the order is right, {_advice(labels)}."
    )


def _lines(labels: Labels, pieces: list[str]) -> list[str]:
    of_the_run = _TIMESTAMP if labels.has_header else _OF_THE_RUN
    text = of_the_run.sub("", "\n".join(pieces)).translate(_PUNCTUATION)
    return [" ".join(words) for words in map(str.split, text.split("\n")) if words]


def _changing(rows: list[str]) -> list[str]:
    """The rows without the words that are the same in all of them."""
    first = rows[0].split()
    same = set(enumerate(first))
    for row in rows:
        if not (same := same.intersection(enumerate(row.split()))):
            return rows
    kept = ((w for at, w in enumerate(row.split()) if (at, w) not in same) for row in rows)
    return [*map(" ".join, kept)]


def _scales(lines: list[str]) -> list[str]:
    return sorted(set(_SCALE.findall("\n".join(set(lines)).lower())))


def _refuse_unlike(one: Labels, other: Labels, mine: list[str], theirs: list[str]) -> None:
    for first, second in zip_longest(mine, theirs, fillvalue=""):
        if first != second:
            raise InputError(
                f"{one.place} and {other.place} differ in the text beside their values: one has"
                f" {quoted(first, 80)} where the other has {quoted(second, 80)}. Only values"
                " are compared, in their order, so make that text alike. If it does not"
                f" matter, {_advice(one, other)}."
            )


def _compare_labels(one: Labels, other: Labels) -> str | None:
    """Refuses a difference that matters, and gives a note on any other."""
    if (one.titles, one.pieces) == (other.titles, other.pieces):
        return None
    mine, theirs = _lines(one, one.pieces), _lines(other, other.pieces)
    if mine and theirs and mine != theirs:
        _refuse_unlike(one, other, _changing(mine), _changing(theirs))
    mine, theirs = _lines(one, one.titles) + mine, _lines(other, other.titles) + theirs
    if not (mine and theirs) or mine == theirs:
        return None
    _refuse_unlike(one, other, _scales(mine), _scales(theirs))
    first, second = next(p for p in zip_longest(mine, theirs, fillvalue="") if p[0] != p[1])
    return (
        f"{one.place} has {quoted(first, 80)} where {other.place} has {quoted(second, 80)}."
        " Only the values are compared."
    )


def refuse_unlike_labels(texts: Sequence[Labels], input_count: int) -> list[str]:
    """Gives the notes. Indexes that do not count up are accepted only if every input has them."""
    labelled = [text for text in texts if text.titles or text.pieces]
    notes = [_compare_labels(one, other) for one, other in combinations(labelled, 2)]
    for text in texts:
        if text.miscount and sum(bool(other.miscount) for other in texts) < input_count:
            raise _miscounted(text)
    return [note for note in notes if note]
