"""Opens a Python object as an input, by the rules that hold for a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.dequantising import refuse_unscaled, weights_of
from bf16cli.files.request import ReadOptions, Request
from bf16cli.tensors.adapters import as_tensor
from bf16cli.tensors.tensor import MAX_RANK, Source, Tensor, may_be_bits, only_tensor

# The first few items tell a list of numbers from one of arrays.
_TELLING = 4


def _refuse_depth(depth: int) -> None:
    if depth > MAX_RANK:
        raise InputError(f"An input is nested over {MAX_RANK} deep, which is the limit.")


def _holds_arrays(given: object, depth: int = 0) -> bool:
    """Whether a list or a tuple holds arrays or mappings, and not just numbers."""
    if not isinstance(given, list | tuple):
        return False
    _refuse_depth(depth)
    return any(
        isinstance(part, Mapping) or getattr(part, "ndim", 0) or _holds_arrays(part, depth + 1)
        for part in given[:_TELLING]
    )


def _leaves(given: Any, path: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    _refuse_depth(len(path))
    given = given._asdict() if hasattr(given, "_asdict") else given
    if isinstance(given, Mapping) or _holds_arrays(given):
        for key, value in given.items() if isinstance(given, Mapping) else enumerate(given):
            yield from _leaves(value, (*path, str(key)))
    elif given is not None:
        yield ".".join(path), given


def _is_tree(given: object) -> bool:
    """A tuple is what a model returns, but a list of arrays that are alike is one array's rows."""
    if not _holds_arrays(given):
        return isinstance(given, Mapping)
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
        for key, value in _leaves(given, ()):
            read = open_operand if isinstance(value, PathLike) else as_tensor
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
    if not any(tensor.count for tensor in source.tensors):
        raise InputError(f"{name} is empty: it has no elements.")
    return source
