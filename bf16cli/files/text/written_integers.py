"""Text that is written without decimal points holds integers, if it is compared with integers."""

from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.tensors.tensor import ELEMENTS, Source, Tensor


def _holds_integers(tensor: Tensor) -> bool:
    if not tensor.is_written_whole:
        return tensor.element.is_integer
    return all(np.isfinite(part).all() and (part == part.round()).all() for part in tensor.chunks())


def _as_integers(tensor: Tensor) -> Tensor:
    if not tensor.is_written_whole:
        return tensor
    if any(np.abs(part).max(initial=0) >= 2.0**53 for part in tensor.chunks()):
        raise InputError(
            f"{tensor.label} holds integers of 2^53 or more, which are not read exactly."
            " Save them as .npy. If they are floats, name their format with `dtype`."
        )
    return replace(
        tensor, element=ELEMENTS["int64"], read=lambda *span: tensor.read(*span).astype(np.int64)
    )


def with_written_integers(got: Source, reference: Source) -> tuple[Source, Source]:
    """Both inputs, with integers in place of each text that holds them on both sides."""
    mine, theirs = list(got.tensors), list(reference.tensors)
    places = {tensor.name: place for place, tensor in enumerate(theirs)}
    for place, tensor in enumerate(mine):
        other = 0 if len(mine) == len(theirs) == 1 else places.get(tensor.name)
        if other is None or not (tensor.is_written_whole or theirs[other].is_written_whole):
            continue
        if _holds_integers(tensor) and _holds_integers(theirs[other]):
            mine[place], theirs[other] = _as_integers(tensor), _as_integers(theirs[other])
    return replace(got, tensors=mine), replace(reference, tensors=theirs)
