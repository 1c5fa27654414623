"""Opens a Python object as an input, by the rules that hold for a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from numbers import Number
from os import PathLike
from types import ModuleType
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.dequantising import refuse_unscaled, weights_of
from bf16cli.files.request import ReadOptions, Request, refuse_empty
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.tensor import MAX_RANK, Source, Tensor, may_be_bits, only_tensor, opaque
from bf16cli.tensors.views import in_memory


def _refuse_depth(depth: int) -> None:
    if depth > MAX_RANK:
        raise InputError(f"An input is nested over {MAX_RANK} deep, which is the limit.")


def _holds_arrays(given: object, depth: int = 0) -> bool:
    """Whether a list or a tuple holds arrays or mappings, and not just numbers."""
    if not isinstance(given, list | tuple):
        return False
    _refuse_depth(depth)
    # A long list of numbers is told by its types alone, which is far quicker.
    return not set(map(type, given)) <= {int, float, bool} and any(
        isinstance(part, Mapping) or getattr(part, "ndim", 0) or _holds_arrays(part, depth + 1)
        for part in given
    )


def _is_data(given: object, depth: int = 0) -> bool:
    """Whether it is an array, a number, a path, or a list of those."""
    if isinstance(given, list | tuple):
        _refuse_depth(depth)
        are_numbers = set(map(type, given)) <= {int, float, bool}
        return are_numbers or all(_is_data(part, depth + 1) for part in given)
    return isinstance(given, Number | PathLike) or hasattr(type(given), "__array__")


def _attributes(given: object) -> Mapping[str, object] | None:
    """What an object holds, such as a dataclass or a model's cache of keys and values."""
    if is_dataclass(given) and not isinstance(given, type):
        return {part.name: getattr(given, part.name) for part in fields(given)}
    is_plain = _is_data(given) or callable(given) or isinstance(given, Enum | ModuleType)
    return None if is_plain else getattr(given, "__dict__", None) or None


def _leaves(given: Any, path: tuple[str, ...], opens_objects: bool) -> Iterator[tuple[str, object]]:
    _refuse_depth(len(path))
    given = given._asdict() if hasattr(given, "_asdict") else given
    is_branch = isinstance(given, Mapping) or _holds_arrays(given)
    if opens_objects and not is_branch:
        given = _attributes(given) or given
        is_branch = isinstance(given, Mapping | list | tuple) and not _is_data(given)
    if is_branch:
        for key, value in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _leaves(value, (*path, str(key)), opens_objects)
    elif given is not None:
        yield ".".join(path), given


def _as_text(name: str, given: object) -> Tensor:
    """What is no number, such as a string or a dtype, is equal if it prints alike."""
    text = repr(given).encode()
    element = opaque(type(given).__name__, max(1, len(text)))
    return in_memory(name, np.frombuffer(text, element.storage).reshape(()), element)


def _is_tree(given: object) -> bool:
    """A tuple is what a model returns, but a list of arrays that are alike is one array's rows."""
    if not _holds_arrays(given):
        return isinstance(given, Mapping) or (is_dataclass(given) and not _is_data(given))
    if not isinstance(given, list):
        return True
    kinds = {(str(getattr(part, "dtype", "")), getattr(part, "shape", None)) for part in given}
    return len(kinds) > 1 or not hasattr(given[0], "shape")


def read_alike(*given: Any) -> list[Any]:
    """Beside a tree, a list of arrays is one too, even if it could be stacked."""
    has_tree = any(map(_is_tree, given))
    return [
        tuple(part) if has_tree and isinstance(part, list) and _holds_arrays(part) else part
        for part in given
    ]


def source_of(
    name: str, given: object, options: ReadOptions, open_operand: Callable[[str, object], Tensor]
) -> Source:
    """A tree of arrays, or a model that has one as its state_dict, is a checkpoint."""
    if isinstance(given, type):
        raise InputError(f"{name} is the class {given.__name__}. Give an instance of it.")
    given = given.state_dict() if hasattr(given, "state_dict") else given
    if _is_tree(given):
        tensors = []
        for key, value in _leaves(given, (), options.is_compared or is_dataclass(given)):
            read = open_operand if isinstance(value, PathLike) else as_tensor
            read = _as_text if options.is_compared and not _is_data(value) else read
            tensors.append(replace(read(f"{name}:{key}", value), name=key))
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise InputError(f"{name} has two entries of one name.")
        source = weights_of(Source(tensors, is_checkpoint=True), None, Request(name, options))
        refuse_unscaled(source)
    else:
        source = Source([as_tensor(name, given)])
        if may_be_bits(tensor := only_tensor(source), options.fmt):
            raise InputError(
                f"{name} holds {tensor.element.name}, which is ambiguous: bit patterns or integers?"
                " View bits as their float dtype, such as bfloat16, or widen integers to int32."
            )
    refuse_empty(source, name, options)
    return source
