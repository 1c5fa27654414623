"""Takes an INPUT operand apart, and makes the tensors of those that name no file."""

import os
import re
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError, suggestion
from bf16cli.files.request import ReadOptions, ReadRequest
from bf16cli.formats.elements import BF16, F32, TF32, find_format
from bf16cli.formats.encoding import all_values, word_type
from bf16cli.formats.parsing import parse_number
from bf16cli.formats.scalar import keep_side
from bf16cli.formats.scaled import find_any_format
from bf16cli.tensors.adapters import literal_tensor
from bf16cli.tensors.tensor import Element, Tensor, element_named, element_of
from bf16cli.text import quoted

_TYPES = "bf16, f16, e4m3 or another format, f64, u8, s8 or int, with be for big-endian (bf16be)"


def names_a_file(path: str) -> bool:
    return path == "-" or os.path.lexists(path)


def _element(name: str) -> Element | None:
    return element_named(name) if find_format(name) or name in ("f64", "float64") else None


def _with_type(request: ReadRequest, suffix: str) -> ReadRequest | None:
    suffix = suffix.lower()
    if suffix == "int":
        return replace(request, as_integers=True)
    element = _element(suffix) or _element(re.sub(r"[-_]?[bl]e$", "", suffix))
    return replace(request, bits_of=element, big_endian=suffix.endswith("be")) if element else None


def parse_operand(operand: str, options: ReadOptions) -> ReadRequest:
    """An existing file wins over any other reading of its name."""
    request = ReadRequest(operand, options)
    if names_a_file(operand):
        return request
    stem, at, suffix = operand.rpartition("@")
    if at and (typed := _with_type(ReadRequest(stem, options), suffix)):
        request = typed
    elif at and names_a_file(stem):
        raise InputError(f"Unknown type {quoted(suffix)} in {operand}. Choose from {_TYPES}.")
    if not names_a_file(request.path):
        for colon in reversed([match.start() for match in re.finditer(":", request.path)]):
            if names_a_file(request.path[:colon]):
                return replace(request, path=request.path[:colon], name=request.path[colon + 1 :])
    return request


def _every_pattern(request: ReadRequest) -> Tensor:
    fmt = BF16 if request.options.fmt is F32 else request.options.fmt
    if fmt.width > TF32.width:
        raise InputError(
            f"{fmt.name} has too many values for all, which stops at {TF32.width} bits."
        )
    words = np.arange(1 << fmt.width, dtype=word_type(fmt))
    _, *bounds = request.path.split(":")
    if bounds:
        if len(bounds) != 2:
            raise InputError(f"{quoted(request.path)} needs two bounds, as in all:-8:8.")
        low, high = (
            keep_side(parse_number(bound or open_end))
            for bound, open_end in zip(bounds, ("-inf", "inf"), strict=True)
        )
        with np.errstate(invalid="ignore"):
            values = all_values(fmt).astype(np.float64)
        words = words[(low <= values) & (values <= high)]
        if not words.size:
            raise InputError(f"{request.path} is empty: {fmt.name} has no value in that range.")
    return literal_tensor(request.path, words, element_of(fmt))


def _missing(path: str) -> InputError:
    folder, name = os.path.split(re.sub(r"(\.\w+):.*", r"\1", path))
    siblings = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
    advice = suggestion(name, siblings)
    if find_any_format(path):
        advice = f' Several formats go in one list, as in `dtype="bf16,{path}"`.'
    return InputError(f"{os.path.join(folder, name)}: no such file.{advice}")


def typed_tensor(request: ReadRequest) -> Tensor:
    """`all`, a range of it, or literal values."""
    text = request.path
    if text.split(":")[0] == "all":
        return _every_pattern(request)
    from bf16cli.files.text.numbers import BadCell, Cells, NumberCells
    from bf16cli.files.text.words import WordCells

    tokens = text.strip("[] ").rstrip(",").split(",")
    cells: Cells = (
        WordCells(request.bits_of) if request.bits_of else NumberCells(request.options.fmt)
    )
    try:
        stored = cells.read(tokens)
    except BadCell as bad:
        begins_as_a_number = re.match(r"\[?[-+]?\.?[0-9]", text)
        looks_like_a_path = re.search(r"/\D|\.[A-Za-z]{2}", text)
        if begins_as_a_number and not looks_like_a_path:
            parse_number(tokens[bad.position])  # Raises, and says what is wrong with the number.
        raise (_missing(text) if text else InputError("An input is empty.")) from None
    return literal_tensor(text, stored, cells.element)
