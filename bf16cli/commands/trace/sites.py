"""The sites of a run: the things that can be blamed for its error."""

import linecache
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.record import Culprit, Phase
from bf16cli.dispatch.private import is_in_backward_pass
from bf16cli.report.records import Finding

Key = TypeVar("Key", bound=Hashable)
_LARGE_PRIME = 1_000_000_007


@dataclass(eq=False)
class Site:
    """One call of an op, or the cast of a tensor."""

    op: str
    module: str
    file: str | None = None
    line: int | None = None
    # For a cast, the tensor's name. Its `op` is then "weight", "buffer" or "input".
    tensor: str | None = None
    share: float = 0.0
    # The format of its result.
    dtype: Any = None
    accumulated_error: float = 0.0
    # The sites that made its arguments.
    sources: list["Site"] = field(default_factory=list, repr=False)
    # A sample of its result in f32 on the same arguments, and of the real result.
    exact: Tensor | None = field(default=None, repr=False)
    rounded: Tensor | None = field(default=None, repr=False)
    # How many values left the format's range here, and the largest of them.
    overflows: int = 0
    peak: float = 0.0
    # How many of its decisions differ in f32, and how many it made. A decision is an integer
    # result, or the side of a jump on which a value falls, as in floor.
    flips: int = 0
    decisions: int = 0
    # Whether it stands only for the jumps of an op, whose rounding has a site of its own.
    is_jump: bool = False
    # Whether an argument has a NaN or inf that f32 does not have.
    reads_not_finite: bool = False
    # Whether it cannot be repeated or differentiated in f32.
    is_gap: bool = False
    is_random: bool = False
    # Whether it is the cast of a complex tensor, of which to() keeps only the real part.
    drops_imaginary: bool = False
    phase: Phase = Phase.FORWARD
    # Whether it is in a script's code outside every model. Its `module` is then empty.
    is_outside: bool = False

    def gain(self, floor: float) -> float:
        """Its accumulated error over that of its arguments, which counts as at least `floor`."""
        before = max([floor, *(source.accumulated_error for source in self.sources)])
        return self.accumulated_error / before

    @property
    def text(self) -> str:
        return linecache.getline(self.file or "", self.line or 0).strip()

    @property
    def has_few_values(self) -> bool:
        return self.exact is not None and self.exact.numel() < thresholds.FEW_VALUES

    def as_culprit(self, cause: Finding) -> Culprit:
        op = f"{self.op} cast" if self.tensor else self.op
        module = None if self.is_outside else self.module
        return Culprit(
            module, op, self.file, self.line, cause.message, self.text, cause.id, self.phase
        )

    def note_overflow(self, exact: Tensor, where: Tensor) -> None:
        if count := int(where.sum()):
            self.overflows += count
            self.peak = max(self.peak, float(exact[where].abs().max()))


def current_phase() -> Phase:
    """Gradient checkpointing repeats forward code inside the backward pass, with gradients on."""
    is_backward = is_in_backward_pass() and not torch.is_grad_enabled()
    return Phase.BACKWARD if is_backward else Phase.FORWARD


@lru_cache(64)
def _sample_positions(count: int, size: int, device: Any) -> Tensor:
    return torch.arange(min(count, size), device=device) * _LARGE_PRIME % max(count, 1)


def sample(tensor: Tensor) -> Tensor:
    """Some of its elements, from the same positions in every tensor of its shape."""
    return tensor.take(_sample_positions(tensor.numel(), thresholds.SAMPLE_SIZE, tensor.device))


def rounding_error(dtype: Any) -> float:
    """The relative L2 error of rounding a tensor to this format once."""
    return float(torch.finfo(dtype).eps * thresholds.ROUNDING_PER_EPSILON)


def share_of(sites: Iterable[Site]) -> float:
    return sum(site.share for site in sites)


def grouped(sites: Iterable[Site], key: Callable[[Site], Key]) -> dict[Key, list[Site]]:
    """The sites by their key. The group with the largest share comes first."""
    groups = defaultdict(list)
    for site in sites:
        groups[key(site)].append(site)
    return dict(sorted(groups.items(), key=lambda group: -share_of(group[1])))


def calls_of_worst_op(sites: Iterable[Site]) -> list[Site]:
    """The calls of the one op on one line that has the largest share, the largest first."""
    groups = grouped(sites, lambda site: (site.file, site.line, site.op))
    return sorted(next(iter(groups.values())), key=lambda site: -site.share)
