"""Opens a Python object as an input, by the rules that hold for a file."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import partial
from numbers import Number
from os import PathLike
from types import ModuleType
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files.dequantising import refuse_unscaled, weights_of
from bf16cli.files.request import ReadOptions, ReadRequest, refuse_empty
from bf16cli.files.trees import Children, leaves, refuse_deep_nesting
from bf16cli.tensors.adapters import as_tensor, is_mlx_array
from bf16cli.tensors.tensor import Source, Tensor, may_be_bits, only_tensor, opaque
from bf16cli.tensors.views import in_memory


def _holds_arrays(given: object, depth: int = 0) -> bool:
    """Whether a list or a tuple holds arrays or mappings, and not just numbers."""
    if not isinstance(given, list | tuple):
        return False
    refuse_deep_nesting(depth, "An input")
    # A long list of numbers is told by its types alone, which is far quicker.
    return not set(map(type, given)) <= {int, float, bool} and any(
        isinstance(part, Mapping) or getattr(part, "ndim", 0) or _holds_arrays(part, depth + 1)
        for part in given
    )


def _is_data(given: object, depth: int = 0) -> bool:
    """Whether it is an array, a number, a path, or a list of those."""
    if isinstance(given, list | tuple):
        refuse_deep_nesting(depth, "An input")
        are_numbers = set(map(type, given)) <= {int, float, bool}
        return are_numbers or all(_is_data(part, depth + 1) for part in given)
    is_array = hasattr(type(given), "__array__") or is_mlx_array(given)
    return is_array or isinstance(given, Number | PathLike)


def _attributes(given: object) -> Mapping[str, object] | None:
    """What an object holds, such as a dataclass or a model's cache of keys and values."""
    if is_dataclass(given) and not isinstance(given, type):
        return {part.name: getattr(given, part.name) for part in fields(given)}
    is_plain = _is_data(given) or callable(given) or isinstance(given, Enum | ModuleType)
    return None if is_plain else getattr(given, "__dict__", None) or None


def _children(given: Any, opens_objects: bool) -> Children:
    """With `opens_objects`, an object's attributes are branches too."""
    given = given._asdict() if hasattr(given, "_asdict") else given
    is_branch = isinstance(given, Mapping) or _holds_arrays(given)
    if opens_objects and not is_branch:
        given = _attributes(given) or given
        is_branch = isinstance(given, Mapping | list | tuple) and not _is_data(given)
    if not is_branch:
        return None
    return given.items() if isinstance(given, Mapping) else enumerate(given)


def _as_text(name: str, given: object) -> Tensor:
    """The bytes of the repr of a string, a dtype or the like, so that two can be compared."""
    text = repr(given).encode()
    element = opaque(type(given).__name__, max(1, len(text)))
    return in_memory(name, np.frombuffer(text, element.storage).reshape(()), element)


def _is_tree(given: object) -> bool:
    """Whether it holds several tensors, as the tuple that a model returns does.

    A list of arrays of one type and shape does not: it is the rows of one array.
    """
    if not _holds_arrays(given):
        return isinstance(given, Mapping) or (is_dataclass(given) and not _is_data(given))
    if not isinstance(given, list):
        return True
    kinds = {(str(getattr(part, "dtype", "")), getattr(part, "shape", None)) for part in given}
    return len(kinds) > 1 or not hasattr(given[0], "shape")


def read_alike(*given: Any) -> list[Any]:
    """If any of the inputs is a tree, makes each list of arrays a tree too, so that they pair."""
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
        children = partial(_children, opens_objects=options.is_compared or is_dataclass(given))
        for key, value in leaves(given, children, name):
            if value is None:
                continue
            read = open_operand if isinstance(value, PathLike) else as_tensor
            read = _as_text if options.is_compared and not _is_data(value) else read
            tensors.append(replace(read(f"{name}:{key}", value), name=key))
        if len({tensor.name for tensor in tensors}) < len(tensors):
            raise InputError(f"{name} has two entries of one name.")
        source = weights_of(Source(tensors, is_checkpoint=True), None, ReadRequest(name, options))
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
