"""Fits a loss's targets, weights and gradient to its classes, and finds its divisor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.printing import brief
from bf16cli.ops.call import Call, Divisor, call_of_op
from bf16cli.ops.cascade import cascade
from bf16cli.reference.formula.bound_call import axis_of
from bf16cli.reference.method import Method
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits, pair
from bf16cli.tensors.tensor import ELEMENTS, Tensor, spans
from bf16cli.tensors.views import broadcast, in_memory
from bf16cli.text import counted, index_text, shape_text


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


@fast_dataclass
class _Classes:
    logits: Tensor
    shape: tuple[int, ...]
    axis: int
    ignored: int

    @property
    def count(self) -> int:
        return self.shape[self.axis]

    @property
    def rows(self) -> tuple[int, ...]:
        return _without(self.shape, self.axis)

    def of_each_row(self, tensor: Tensor, noun: str) -> Tensor:
        if tensor.count == 1:
            return broadcast(replace(tensor, shape=()), self.rows)
        if fits(tensor, self.rows):
            return replace(tensor, shape=self.rows)
        is_last = self.axis < len(self.shape) - 1 and fits(tensor, self.shape[:-1])
        advice = " If the classes come last, add `axis=-1`." if is_last else ""
        raise InputError(
            f"Shapes do not match: {describe(self.logits)}, but {describe(tensor)}. With the"
            f" classes on axis {self.axis}, {noun} shape {shape_text(self.rows)}.{advice}"
        )

    def repeated(self, per_row: Tensor) -> Tensor:
        shape = (*self.shape[: self.axis], 1, *self.shape[self.axis + 1 :])
        return broadcast(replace(per_row, shape=shape), self.shape)

    def counted(self, indexes: Tensor) -> Iterator[tuple[Array, Array]]:
        """The indexes that are not ignored, with their rows' numbers."""
        for start, stop in spans(0, indexes.count):
            values = indexes.values(start, stop).astype(np.float64)
            is_counted = values != self.ignored
            is_class = (values >= 0) & (values < self.count) & (values == np.rint(values))
            for at in np.flatnonzero(is_counted & ~is_class)[:1].tolist():
                place = index_text(Order.plain(self.rows).index(start + at))
                advice = "Probabilities need the shape of the logits."
                if (value := values[at]).is_integer():
                    advice = f"If it marks padding, add `ignore_index={int(value)}`."
                raise InputError(
                    f"{'The target' if indexes.is_literal else indexes.label} holds"
                    f" {brief(value, 17)}{f' at index {place}' * (indexes.count > 1)}, but a class"
                    f" index must be a whole number from 0 to {self.count - 1}. {advice}"
                )
            yield values[is_counted].astype(np.intp), start + np.flatnonzero(is_counted)

    def one_hot(self, indexes: Tensor) -> Tensor:
        """Indexes are only ever compared, so none is rounded."""
        column = np.arange(self.count).reshape(-1, *[1] * (len(self.rows) - self.axis))
        classes = np.where(column == self.ignored, -1 - abs(self.ignored), column)
        every = broadcast(in_memory("classes", classes, ELEMENTS["int64"]), self.shape)
        repeated = self.repeated(indexes)

        def read(start: int, stop: int) -> Array:
            is_class: Array = repeated.values(start, stop) == every.read(start, stop)
            return is_class

        return replace(repeated, element=ELEMENTS["bool"], read=read, has_shape=True, uncertainty=0)

    def divisor(self, indexes: Tensor, weight: Tensor | None, method: Method) -> Divisor:
        fmt, rounding = method.fmt, method.rounding
        if weight is None:
            count = sum(rows.size for _, rows in self.counted(indexes))
            stored = round_array(np.array([count], np.float32), fmt, rounding.for_inputs())
            return Divisor(count, count, stored.item())
        given = np.broadcast_to(weight.values(0, weight.count), self.count)
        cast = round_array(given, fmt, rounding.for_inputs())
        uses = sum(np.bincount(part, minlength=self.count) for part, _ in self.counted(indexes))
        total = cascade(((cast[part], rows) for part, rows in self.counted(indexes)), fmt, rounding)
        of_given, of_cast = (float((w * uses).sum(where=uses > 0)) for w in (given, cast))
        return Divisor(of_given, of_cast, total)


def _plain(count: int) -> Divisor:
    return Divisor(count, count, count)


def _cross_entropy(
    call: Call, tensors: dict[str, Tensor], method: Method, ignored: int
) -> tuple[Call, dict[str, Tensor]]:
    logits, target, weight = tensors["x"], tensors["t"], tensors.get("w")
    shape = logits.shape or (1,)
    classes = _Classes(logits, shape, axis_of(call.op, method.axis, shape) or 0, ignored)
    if weight and weight.count not in (1, classes.count):
        raise InputError(
            f"Shapes do not match: {describe(weight)}, but axis {classes.axis} of the logits has"
            f" {counted(classes.count, 'class', 'classes')}. Give a weight for each class."
        )
    if weight:
        tensors["w"] = replace(weight, shape=(weight.count,))
    if (grad := tensors.get("g")) and grad.count > 1:
        tensors["g"] = classes.repeated(classes.of_each_row(grad, "the gradient needs"))
    divisor = _plain(math.prod(classes.rows))
    if target.shape == shape or (classes.count > 1 and fits(target, shape, logits.has_shape)):
        if ignored >= 0:
            raise InputError(
                "`ignore_index` is for class indexes, and this target is probabilities."
            )
    elif len(target.shape) > len(shape) and not logits.element.is_float:
        raise InputError(f"The logits come first, and {logits.label} holds integers. Swap the two.")
    elif target.narrow_format:
        raise InputError(
            f"{target.label} is {target.element.name}, which rounds class indexes. Give integers,"
            f" or probabilities of shape {shape_text(shape)}."
        )
    else:
        needs = f"probabilities need shape {shape_text(shape)}, and class indexes"
        indexes = classes.of_each_row(target, needs)
        call = call_of_op(call.op.name, 2, method.fmt, replace(call.variant, is_twin=True))
        divisor, tensors["t"] = classes.divisor(indexes, weight, method), classes.one_hot(indexes)
    is_mean = call.variant.reduction in (None, "mean")
    return replace(call, divisor=divisor if is_mean else _plain(1)), tensors


def fit_to_classes(
    call: Call, tensors: Mapping[str, Tensor], method: Method, ignored: int
) -> tuple[Call, dict[str, Tensor]]:
    """For cross_entropy and kl_div."""
    if call.op.reduces:
        return _cross_entropy(call, dict(tensors), method, ignored)
    _, leader = pair(tensors)
    assert leader
    counts = {"mean": leader.count, "batchmean": (*leader.shape, 1)[0]}
    divisor = _plain(counts.get(call.variant.reduction or "mean", 1))
    return replace(call, divisor=divisor), dict(tensors)
