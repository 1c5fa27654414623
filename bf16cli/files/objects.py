"""Opens a Python object as an input, by the rules that hold for a file."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from bf16cli.errors import InputError
from bf16cli.files.dequantising import refuse_unscaled, weights_of
from bf16cli.files.request import ReadOptions, Request
from bf16cli.tensors.adapters import as_tensor, is_torch_tensor
from bf16cli.tensors.tensor import MAX_RANK, Source, Tensor, may_be_bits, only_tensor


def _leaves(given: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    if len(path) > MAX_RANK:
        raise InputError(f"The mapping is nested over {MAX_RANK} deep, which is the limit.")
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, str(key)))
        elif value is not None:
            yield ".".join((*path, str(key))), value


def source_of(
    name: str, given: object, options: ReadOptions, open_operand: Callable[[str, object], Tensor]
) -> Source:
    """A mapping, or a model that has one as its state_dict, is a checkpoint."""
    given = given.state_dict() if hasattr(given, "state_dict") else given
    # What a model returns: several tensors, which may differ in shape.
    if isinstance(given, tuple) and any(is_torch_tensor(part) and part.ndim for part in given):
        given = dict(enumerate(given))
    if isinstance(given, Mapping):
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
