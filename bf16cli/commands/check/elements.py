"""Some elements of an output, each beside what it is held to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.stats.deviation import Deviation
from bf16cli.stats.positions import Positions, positions_at
from bf16cli.tensors.tensor import CHUNK

# To examine a few elements takes about as long as to examine this many.
_POOL = CHUNK // 8


@fast_dataclass
class Part:
    """A whole batch, in which an input may be one value for all, or a pick from batches."""

    positions: Positions
    got: Array
    reference: Array
    expected: Array
    # What places an element in a plot or a region.
    axis: Array
    inputs: Mapping[str, Array]

    def _columns(self) -> list[Array]:
        return [self.got, self.reference, self.expected, self.axis, *self.inputs.values()]

    def _with(self, positions: Array, columns: Iterable[Array]) -> "Part":
        got, reference, expected, axis, *inputs = columns
        named = dict(zip(self.inputs, inputs, strict=True))
        return Part(positions, got, reference, expected, axis, named)

    def at(self, places: Array) -> "Part":
        columns = (values.take(places, mode="clip") for values in self._columns())
        return self._with(positions_at(self.positions, places), columns)

    @property
    def each_position(self) -> Array:
        is_run = isinstance(self.positions, int)
        return self.positions + np.arange(self.got.size) if is_run else np.asarray(self.positions)

    def deviation(self, fmt: Format) -> Deviation:
        return Deviation(self.got, self.reference, self.expected, fmt, may_overflow=True)


def _joined(picks: Sequence[Part]) -> Part:
    columns = map(np.concatenate, zip(*(pick._columns() for pick in picks), strict=True))
    return picks[0]._with(np.concatenate([pick.each_position for pick in picks]), columns)


def pooled(parts: Iterable[Part]) -> Iterator[Part]:
    """The same elements in the same order, with the picks joined until they are worth a pass."""
    waiting: list[Part] = []
    count = 0
    for part in parts:
        is_pick = not isinstance(part.positions, int)
        if is_pick and part.got.size:
            waiting.append(part)
            count += part.got.size
        if waiting and (count >= _POOL or not is_pick):
            yield _joined(waiting)
            waiting, count = [], 0
        if not is_pick:
            yield part
    if waiting:
        yield _joined(waiting)
