"""Reads the elements of an output, each beside its reference and its expected value."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, is_exact, round_array, spacing
from bf16cli.formats.elements import Format
from bf16cli.formats.printing import brief
from bf16cli.reference.base import Reference, ReferenceBatch, ReferenceSample
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.positions import Positions, positions_at
from bf16cli.stats.profile import axis_values
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.tensor import CHUNK, Tensor
from bf16cli.text import index_text

# To examine a few elements takes about as long as to examine this many.
_POOL_SIZE = CHUNK // 8


@fast_dataclass
class Part:
    """Some elements: a whole batch, or a selection from one or more batches.

    A whole batch has its first position as `positions`, and an input may be one value for all.
    """

    positions: Positions
    got: Array
    reference: Array
    expected: Array
    # Each element's value on a plot's x axis: an input, or else the reference. Failures are grouped
    # into ranges of it too.
    axis: Array
    inputs: Mapping[str, Array]
    # Gives the reference sample at any of its positions.
    sample_at: Callable[[Array], ReferenceSample]

    def _columns(self) -> list[Array]:
        return [self.got, self.reference, self.expected, self.axis, *self.inputs.values()]

    def _with(self, positions: Array, columns: Iterable[Array]) -> "Part":
        got, reference, expected, axis, *inputs = columns
        named = dict(zip(self.inputs, inputs, strict=True))
        return Part(positions, got, reference, expected, axis, named, self.sample_at)

    def at(self, places: Array) -> "Part":
        """A selection. `places` index this part's arrays, and are not positions in the output."""
        # To clip the indexes repeats an input that is one value for all.
        columns = (values.take(places, mode="clip") for values in self._columns())
        return self._with(positions_at(self.positions, places), columns)

    @property
    def each_position(self) -> Array:
        is_whole_batch = isinstance(self.positions, int)
        return (
            self.positions + np.arange(self.got.size)
            if is_whole_batch
            else np.asarray(self.positions)
        )

    def deviation(self, fmt: Format) -> Deviation:
        return Deviation(self.got, self.reference, self.expected, fmt, may_overflow=True)


@fast_dataclass(eq=False)
class JudgedOutput:
    """An output beside its reference. Positions count in the reference's order of elements."""

    reference: Reference
    tensor: Tensor
    report_options: ReportOptions

    @cached_property
    def _in_order(self) -> Tensor:
        return self.reference.order.applied(self.tensor)

    @property
    def tensors(self) -> list[Tensor]:
        """All that a pass over the output reads."""
        return [self._in_order, *self.reference.tensors]

    def values_for(self, batch: ReferenceBatch) -> Array:
        """The output's values for a batch, in f32. Refuses any that the format does not hold."""
        reference, fmt = self.reference, self.reference.fmt
        got = self._in_order.values(batch.start, batch.start + batch.reference.size)
        if self.tensor.element.fmt is not fmt and not (exact := is_exact(got, fmt)).all():
            at = int(exact.argmin())
            digits = ", or give all its digits" if self.tensor.element.name == "text" else ""
            raise InputError(
                f"{self.tensor.label} is not {fmt.name} data: at index"
                f" {index_text(reference.order.index(batch.start + at))} it holds"
                f" {brief(got[at], 9)}. An output is never rounded before it is judged."
                f" Name its format with `dtype`{digits}{reference.advice_on_wrong_format}."
            )
        return got.astype(np.float32, copy=False)

    def values_at(self, positions: Array, expected: Array) -> Array:
        got = self._in_order.take(positions).astype(np.float32, copy=False)
        return self._allowing_for_printing(got, expected)

    def part(self, batch: ReferenceBatch, got: Array, places: Array | None = None) -> Part:
        """The whole batch, or those places of it."""
        axis = axis_values(batch.cast_inputs, batch.reference)
        # If the expected values must still be rounded, that is done below, for those places only.
        expected = batch.reference if batch.expected is None else batch.expected
        sample_at = batch.sample_at or self.reference.at
        part = Part(batch.start, got, batch.reference, expected, axis, batch.inputs, sample_at)
        part = part if places is None else part.at(places)
        if batch.expected is None:
            expected = round_array(part.reference, self.reference.fmt, self.reference.rounding)
            part = replace(part, expected=expected)
        return replace(part, got=self._allowing_for_printing(part.got, part.expected))

    def _allowing_for_printing(self, got: Array, expected: Array) -> Array:
        """Text with few digits may stand for several values. If one is the expected, take that."""
        if not (width := 2 * self.tensor.uncertainty):
            return got
        fits = (spacing(got, self.reference.fmt) < width) & (np.abs(got - expected) <= width)
        return np.where(fits, expected, got)


def _joined(selections: Sequence[Part]) -> Part:
    columns = map(np.concatenate, zip(*(part._columns() for part in selections), strict=True))
    return selections[0]._with(np.concatenate([part.each_position for part in selections]), columns)


def pooled(parts: Iterable[Part]) -> Iterator[Part]:
    """The same elements in the same order, with small selections joined into larger ones."""
    waiting: list[Part] = []
    count = 0
    for part in parts:
        is_selection = not isinstance(part.positions, int)
        if is_selection and part.got.size:
            waiting.append(part)
            count += part.got.size
        if waiting and (count >= _POOL_SIZE or not is_selection):
            yield _joined(waiting)
            waiting, count = [], 0
        if not is_selection:
            yield part
    if waiting:
        yield _joined(waiting)
