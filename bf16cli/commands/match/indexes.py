"""The errors of a result that holds indexes. A near index is no better than a far one."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match import thresholds
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.groups import Failure
from bf16cli.commands.match.results import ByResult
from bf16cli.dispatch.surveyed_run import Choice


class IndexErrors(Errors):
    """An index is right if some noisy run chose it too."""

    def beyond_f32(self, errors: Tensor | None = None) -> Tensor:
        return self._is_wrong(errors, self.expectation.f32_picks)

    def is_beyond_f32(self) -> bool:
        return bool(self.beyond_f32().any())

    def is_far_beyond_f32(self) -> bool:
        return False  # Each run may break a tie in a new way.

    def failure(self, errors: Tensor | None = None, margin: float = 1) -> Failure | None:
        is_wrong = self._is_wrong(errors, self.expectation.picks)
        return Failure(Reason.DISTANCE, is_wrong) if is_wrong.any() else None

    def passing_error(self, is_rounded: bool) -> float:
        """It is 1 if some index could be any."""
        runs = self.expectation.picks if is_rounded else self.expectation.f32_picks
        return float(self._choice is None and _has_many_ties(self._chosen(runs)).any())

    @cached_property
    def _choice(self) -> Choice | None:
        """The op that gave these indexes, or whose first ones they are."""
        for choice in self.expectation.choices:
            count, rest = divmod(self.exact.numel(), len(choice.indexes))
            first = choice.indexes[:, :count].flatten()
            if count and not rest and first.equal(self.exact.flatten().long()):
                return choice
        return None

    def _chosen(self, runs: Sequence[ByResult]) -> Tensor:
        """The exact indexes and those of each run, along a new last axis."""
        errors = torch.stack([torch.zeros_like(self.errors), *map(self.part_of, runs)], -1)
        return self.exact[..., None] + errors.long()

    def _is_wrong(self, errors: Tensor | None, runs: Sequence[ByResult]) -> Tensor:
        got = self.exact + (self.errors if errors is None else errors).long()
        chosen = self._chosen(runs)
        is_right = (chosen == got[..., None]).any(-1)
        if not is_right.all():
            is_right |= self._is_as_good(got, chosen)
        return ~is_right | self._repeats(got)

    def _is_as_good(self, got: Tensor, chosen: Tensor) -> Tensor:
        """Whether each index points at the exact one's value, or among many ties at one like it."""
        if self._choice is None:
            return _has_many_ties(chosen)
        rows = self._choice.values

        def values_at(indexes: Tensor) -> Tensor:
            within = indexes.long().reshape(len(rows), -1).clamp(0, rows.shape[1] - 1)
            return rows.gather(1, within).view(indexes.shape)

        # The runs show only part of the range, so half as much again is granted on each side.
        low, high = values_at(chosen).double().aminmax(dim=-1)
        value, slack = values_at(got), ((high - low) / 2).nan_to_num(0, 0, 0)
        is_like = _has_many_ties(chosen) & (value >= low - slack) & (value <= high + slack)
        return (got >= 0) & (got < rows.shape[1]) & (is_like | (value == values_at(self.exact)))

    def _repeats(self, got: Tensor) -> Tensor:
        """The indexes that come twice in what topk or sort gave for one row."""
        repeats = torch.zeros_like(got, dtype=torch.bool)
        if not self.expectation.has_ranking:
            return repeats
        if self._choice:
            return _is_repeat(got.reshape(len(self._choice.values), -1)).view(got.shape)
        lengths = {choice.indexes.shape[1] for choice in self.expectation.choices}
        for axis, length in enumerate(got.shape):
            is_of_a_row = length in lengths or axis == got.ndim - 1
            if is_of_a_row and not _is_repeat(self.exact.movedim(axis, -1)).any():
                repeats |= _is_repeat(got.movedim(axis, -1)).movedim(-1, axis)
        return repeats


def _has_many_ties(chosen: Tensor) -> Tensor:
    """Where so many candidates tie that the runs cannot have shown them all."""
    return (~_is_repeat(chosen)).sum(-1) > thresholds.MAX_TIED_CHOICES


def _is_repeat(values: Tensor) -> Tensor:
    """Whether each value has come before along the last axis."""
    ordered, places = values.sort(stable=True)
    is_same = ordered.diff(prepend=ordered[..., :1] - 1) == 0
    return torch.zeros_like(is_same).scatter_(-1, places, is_same)
