"""The errors of a result that holds indexes. A near index is no better than a far one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bf16cli.commands.check.record import Reason
from bf16cli.commands.match import thresholds
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import ByResult
from bf16cli.commands.match.groups import Failure


class IndexErrors(Errors):
    """An index is right if some noisy run chose it too."""

    def beyond_f32(self, errors: Tensor | None = None) -> Tensor:
        return self._is_wrong(errors, self.expectation.f32_choices)

    def is_far_beyond_f32(self) -> bool:
        return False  # Each run may break a tie in a new way.

    def failure(self, errors: Tensor | None = None, margin: float = 1) -> Failure | None:
        is_wrong = self._is_wrong(errors, self.expectation.choices)
        return Failure(Reason.DISTANCE, is_wrong) if is_wrong.any() else None

    def passing_error(self, is_rounded: bool) -> float:
        """The share of the indexes that could be any."""
        runs = self.expectation.choices if is_rounded else self.expectation.f32_choices
        return float(_is_open(self._chosen(runs)).float().mean())

    def _chosen(self, runs: Sequence[ByResult]) -> Tensor:
        """The exact choices and those of each run, as errors along a new last axis."""
        return torch.stack([torch.zeros_like(self.errors), *map(self.part_of, runs)], -1)

    def _is_wrong(self, errors: Tensor | None, runs: Sequence[ByResult]) -> Tensor:
        errors, chosen = self.errors if errors is None else errors, self._chosen(runs)
        is_wrong = (chosen != errors[..., None]).all(-1) & ~_is_open(chosen)
        if self.expectation.has_ranking and errors.ndim and not _is_repeat(self.exact).any():
            is_wrong |= _is_repeat(self.exact + errors.long())
        return is_wrong


def _is_open(chosen: Tensor) -> Tensor:
    """Where so many candidates tie that the runs cannot have shown them all."""
    return (~_is_repeat(chosen)).sum(-1) > thresholds.MAX_TIED_CHOICES


def _is_repeat(values: Tensor) -> Tensor:
    """Whether each value has come before along the last axis."""
    ordered, places = values.sort(stable=True)
    is_same = ordered.diff(prepend=ordered[..., :1] - 1) == 0
    return torch.zeros_like(is_same).scatter_(-1, places, is_same)
