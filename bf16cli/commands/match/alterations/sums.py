"""Alterations of an op that combines many terms: it loses the last ones, or adds up in 16 bits."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations.base import Alteration, Change, of_argument, sites
from bf16cli.dispatch import op_kinds
from bf16cli.dispatch.shadow_only_run import WideOp
from bf16cli.dispatch.surveyed_run import OpRecord, TensorShape
from bf16cli.dispatch.values import NARROW
from bf16cli.report.ids import Id

# To these, a term of -inf is as none.
_MAXIMA = ("amax", "max", "logsumexp", "softmax", "safe_softmax", "log_softmax")
# The ops whose sum is replayed, with the axis of the second operand that has its terms.
_REPLAYED = {"sum": None, "mean": None, "mm": 0, "bmm": 1, "embedding_dense_backward": 0}
# The counts of terms that kernels take at a time.
_TILES = (4, 8, 16, 32, 64, 128)


def _summed_axes(op: OpRecord) -> tuple[int, Sequence[int]]:
    """The operand whose terms the op combines, and the axes along which it does."""
    if op.name in op_kinds.MATMULS:
        return op_kinds.MATMULS[op.name], [-1]
    first = op.args[0] if op.args else None
    if not isinstance(first, TensorShape) or not first.is_float or not first.shape:
        return 0, []
    if op.name in ("sum", "mean", *_MAXIMA):
        axes = op.args[1] if len(op.args) > 1 else None
        return 0, [axes] if isinstance(axes, int) else axes or range(len(first.shape))
    if op.name == "convolution":
        return 0, [1]
    sums_its_gradient = op.is_backward and (op.name in op_kinds.SUMS or "norm" in op.name)
    return 0, range(len(first.shape)) if sums_its_gradient else []


def dropped_terms(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    """The last term is left out, or all that do not fill a tile."""
    for site in sites(ops):
        op = site.op
        place, axes = _summed_axes(op)
        nothing = -math.inf if op.name in _MAXIMA else 0
        for axis in axes:
            length = op.args[place].shape[axis]
            for count in sorted({1, *(length % tile for tile in _TILES)} - {0, length}):
                what = f"{{op}} left out the last {count} of {length} terms"
                change = of_argument(place, partial(_without_last, count, axis, nothing))
                # A kernel computes each of an op's gradients by itself, and may get only one wrong.
                indexes = range(len(op.result_shapes)) if op.is_backward else ()
                singly: list[Change] = [partial(_in_one_result, i, change) for i in indexes]
                for each in singly or [change]:
                    yield site.altered(Id.DROPPED_TERMS, each, what)


def _without_last(count: int, axis: int, nothing: float, values: Tensor) -> Tensor:
    values = values.clone()
    values.narrow(axis, -count, count).fill_(nothing)
    return values


def _in_one_result(index: int, change: Change, step: WideOp, size: float) -> Any:
    returned = step.run()
    step.float_results(returned)[index].copy_(step.float_results(change(step, size))[index])
    return returned


def narrow_accumulators(ops: Sequence[OpRecord], narrow: Any) -> Iterator[Alteration]:
    """The op is run on one tile of terms at a time, and its results are added up in 16 bits."""
    cause = Id.F16_ACCUMULATOR if narrow is torch.float16 else Id.BF16_ACCUMULATOR
    what = f"{{op}} kept its running sum in {NARROW[narrow]}"
    for site in sites(ops):
        place, axes = _summed_axes(site.op)
        if not axes or site.op.name not in _REPLAYED:
            continue
        length = site.op.args[place].shape[axes[0]]
        for tile, rounds_parts in product((1, *_TILES[1:]), (False, True)):
            if 2 < length / tile <= thresholds.MAX_REPLAYED_ADDITIONS:
                change = partial(_added_up, narrow, axes[0], tile, rounds_parts)
                yield site.altered(cause, change, what)


def _added_up(narrow: Any, axis: int, tile: int, rounds_parts: bool, step: WideOp, _: float) -> Any:
    first, *rest = step.args
    length = first.shape[axis]
    total: Any = 0
    for start in range(0, length, tile):
        count = min(tile, length - start)
        if (second_axis := _REPLAYED[step.name]) is not None:
            rest[0] = step.args[1].narrow(second_axis, start, count)
        part = step.run((first.narrow(axis, start, count), *rest))
        part = part * count / length if step.name == "mean" else part
        part = part.to(narrow).to(part.dtype) if rounds_parts else part
        total = (total + part).to(narrow).to(part.dtype)
    return total
