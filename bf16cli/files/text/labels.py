"""Labels say which value is which, so texts that are compared must not differ in them."""

import re
from collections.abc import Sequence
from itertools import combinations, zip_longest
from statistics import mode

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.request import Labels, Request
from bf16cli.files.text.skipping import forms_of, without_names
from bf16cli.text import quoted

# What tells only when and where a text was printed.
_OF_THE_RUN = re.compile(
    r"""(?:\d{4}[-/]\d\d[-/]\d\d[ T])?\d\d?:\d\d:\d\d(?:[.,]\d++)?  # A timestamp
    | ^\[[ ]*+\d++\.\d{6}\] | ^\W?1\d{9}\.\d++ | \b(?:cuda|[cgntx]pu|mps|xla):\d++
    | ^\$\d++(?=[ ]=) | ^(?:In[ ]|Out)\[\d++\]:  # The prompts of gdb and IPython""",
    re.M | re.X,
)
_PUNCTUATION = str.maketrans(dict.fromkeys("\t\r\"'`,;:=|()[]{}", " "))
_DIGITS = re.compile(r"[0-9]+")
_NAME = re.compile(r"^[ \t]*+[^\W\d][\w.]*+(?=[ ]?[:=\[])", re.M)
_ONLY_DIGITS = bytes(code if chr(code) in "0123456789" else ord(" ") for code in range(256))
_ADVICE = "name the column or key to read, as in FILE:NAME, or keep only the values"


def keep_labels(request: Request, text: str, is_title: bool = False) -> None:
    """Remembers skipped text for a comparison, unless the operand names the part that it means."""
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


def check_order(request: Request, labels: list[str]) -> None:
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


def _miscounted(labels: Labels) -> InputError:
    return InputError(
        f"{labels.place}: {labels.miscount}. Values are paired by their order, so sort the lines."
        f" If the order is right, {_ADVICE}."
    )


def _lines(labels: Labels, with_titles: bool) -> list[str]:
    # One text may be headed "kernel" and the other "reference", or name its one tensor so.
    titles = [title for title in labels.titles if with_titles and _DIGITS.search(title)]
    text = "\n".join(labels.pieces)
    if len(set(_NAME.findall(text))) == 1:
        text = _NAME.sub("", text)
    text = "\n".join([*titles, text])
    text = (text if labels.has_header else _OF_THE_RUN.sub("", text)).translate(_PUNCTUATION)
    return [" ".join(words) for words in map(str.split, text.split("\n")) if words]


def refuse_unlike_labels(texts: Sequence[Labels], input_count: int) -> None:
    """Indexes that do not count up are accepted only if every input has the same ones."""
    labelled = [text for text in texts if text.titles or text.pieces]
    for one, other in combinations(labelled, 2):
        # Above the same table, a title that only one text has contradicts nothing.
        with_titles = bool(one.titles and other.titles) or not (one.pieces and other.pieces)
        if one.pieces == other.pieces and (one.titles == other.titles or not with_titles):
            continue
        mine, theirs = _lines(one, with_titles), _lines(other, with_titles)
        for first, second in zip_longest(mine, theirs, fillvalue="") if mine and theirs else ():
            if first != second:
                raise InputError(
                    f"{one.place} and {other.place} differ in the text beside their values: one has"
                    f" {quoted(first, 80)} where the other has {quoted(second, 80)}. Only values"
                    " are compared, in their order, so make that text alike. If it does not"
                    f" matter, put # before a title, {_ADVICE}."
                )
    for text in texts:
        if text.miscount and sum(bool(other.miscount) for other in texts) < input_count:
            raise _miscounted(text)
