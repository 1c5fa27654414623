"""How often each bit pattern of a narrow format occurs."""

from typing import Self

import numpy as np

from bf16cli.fast_dataclass import mutable_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.stats.mergeable import Stats

# Fewer patterns than this share of a table are quicker to sort, or to add one by one.
_FEW = 1 / 16


@mutable_dataclass
class PatternCounts(Stats):
    """A table of all patterns, which is made only once it is needed.

    A checkpoint can have thousands of tensors that are far smaller than the table.
    """

    width: int
    _table: Array | None = None
    # Until there is a table: some patterns, which may repeat, and a count for each.
    _listed: tuple[Array, Array] | None = None

    def add(self, patterns: Array, counts: Array | None = None) -> None:
        """`counts` tells how often each pattern occurs, where that is not once."""
        size = 1 << self.width
        if counts is None and patterns.size > _FEW * size:
            self._as_table()[:] += np.bincount(patterns, minlength=size)
        elif self._table is None and self._listed is None:
            self._listed = patterns, np.ones(patterns.size, np.int64) if counts is None else counts
        else:
            np.add.at(self._as_table(), patterns, 1 if counts is None else counts)

    def _as_table(self) -> Array:
        if self._table is None:
            self._table = np.zeros(1 << self.width, np.int64)
            if self._listed:
                np.add.at(self._table, *self._listed)
            self._listed = None
        return self._table

    def merge(self, later: Self) -> Self:
        if later._table is not None:
            self._as_table()[:] += later._table
        elif later._listed:
            self.add(*later._listed)
        return self

    def present(self) -> tuple[Array, Array]:
        """The patterns that occur, in rising order, and the count of each."""
        if self._listed and self._listed[0].size <= _FEW * (1 << self.width):
            patterns, counts = self._listed
            distinct = np.sort(patterns)
            distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
            return distinct, np.bincount(distinct.searchsorted(patterns), counts).astype(np.int64)
        table = self._as_table()
        distinct = np.flatnonzero(table != 0)
        return distinct, table[distinct]
