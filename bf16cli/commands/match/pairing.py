"""Sets each of the kernel's results beside the reference's, and fails those that do not fit it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.indexes import IndexErrors
from bf16cli.commands.match.record import OutputRecord
from bf16cli.commands.match.results import Key, Results, Role, name_of
from bf16cli.dispatch.values import as_real
from bf16cli.tensors.tensor import element_named
from bf16cli.text import shape_text


def dtype_name(tensor: Tensor) -> str:
    element = element_named(str(tensor.dtype))
    return element.name if element else str(tensor.dtype).removeprefix("torch.")


def paired(expectation: Expectation, got: Results) -> list[Errors | OutputRecord]:
    """The errors of each result, or the verdict on one that is missing or has another form."""
    keys = {**expectation.first.tensors, **got.tensors}
    pairs = [
        _pair(key, expectation, got) for key in keys if _is_judged(key, expectation.first, got)
    ]
    return [*pairs, *_other_effects(expectation.first, got)]


def _other_effects(first: Results, got: Results) -> Iterator[OutputRecord]:
    for name in got.spilled:
        if name not in first.spilled:
            message = "The kernel writes to memory that lies between or beside its elements."
            yield _unequal((Role.IN_PLACE, name), None, message)
    for name in sorted(first.removed ^ got.removed):
        side = "kernel" if name in got.removed else "reference"
        yield _unequal((Role.IN_PLACE, name), None, f"Only the {side} removes it.")


def _is_judged(key: Key, first: Results, got: Results) -> bool:
    """The finding `not-examined` names the gradients that are not."""
    role, name = key
    if role is Role.OUTPUT:
        return True
    if name not in first.given or name not in got.given:
        return False
    return role is Role.IN_PLACE or (key in first.tensors and got.has_backward)


def _pair(key: Key, expectation: Expectation, got: Results) -> Errors | OutputRecord:
    mine, theirs = got.value_of(key), expectation.first.value_of(key)
    if mine is None or theirs is None:
        return _unequal(key, mine, f"The {'kernel' if mine is None else 'reference'} lacks it.")
    if problem := _other_form(key, mine, theirs, expectation.first, got):
        return _unequal(key, mine, problem)
    if key in expectation.exact:
        kind = IndexErrors if key in expectation.indexes else Errors
        return kind(expectation, key, mine, expectation.exact[key])
    unchanged = as_real(theirs).cpu()
    exact = unchanged.double() if unchanged.is_floating_point() else unchanged
    return Errors(expectation, key, mine, exact)


def _other_form(key: Key, mine: Tensor, theirs: Tensor, first: Results, got: Results) -> str | None:
    if mine.shape != theirs.shape:
        return f"It has the shape {shape_text(mine.shape)}, not {shape_text(theirs.shape)}."
    if key[0] is not Role.OUTPUT:
        return None
    if mine.dtype != theirs.dtype and not _may_differ_in_dtype(mine, theirs, first):
        return f"It is {dtype_name(mine)}, not {dtype_name(theirs)}."
    if key[1] in first.upstream and key[1] not in got.differentiable:
        return (
            "It has no gradient, though the reference's has one. If that is meant, detach it in the"
            " reference too, or call under torch.no_grad()."
        )
    return None


def _may_differ_in_dtype(mine: Tensor, theirs: Tensor, first: Results) -> bool:
    """A reference may leave its result wide, and its indexes are int64 whatever a kernel's are."""
    if not mine.is_floating_point() or not theirs.is_floating_point():
        return theirs.dtype is torch.int64 and mine.dtype is torch.int32
    is_inputs = any(mine.dtype is tensor.dtype for tensor in first.given.values())
    return theirs.itemsize >= 4 and mine.itemsize > 1 and (is_inputs or mine.itemsize >= 4)


def _unequal(key: Key, mine: Tensor | None, message: str) -> OutputRecord:
    return OutputRecord(
        name=name_of(key),
        verdict="fail",
        reason=Reason.UNEQUAL,
        message=message,
        dtype=None if mine is None else dtype_name(mine),
        shape=None if mine is None else tuple(mine.shape),
    )
