"""What the modules return in the narrow run, and where their shadows leave the real f32 run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.sites import sample
from bf16cli.dispatch import thresholds as dispatch_thresholds
from bf16cli.dispatch.values import NARROW, distance, finite_part, widened


class _ShadowDistance(NamedTuple):
    """How far the shadow of a module's output is from its output in the real f32 run."""

    module: str
    distance: float
    follows_flip: bool


def _overflows_f16(shadow: Tensor) -> bool:
    return bool(finite_part(shadow).abs().max() > dispatch_thresholds.NEAR_F16_MAX)


class ModuleOutputs:
    def __init__(self, f32_samples: Mapping[str, Sequence[Tensor | None]]) -> None:
        self._f32_samples = f32_samples
        self._distances: list[_ShadowDistance] = []
        # How often each module returns, in the order in which they first do.
        self.counts: Counter[str] = Counter()
        # The modules that return narrow values, and those whose f32 values would overflow f16.
        self.narrow: set[str] = set()
        self.too_large: set[str] = set()

    def add(
        self, module: str, outputs: list[Tensor], shadows: list[Tensor], follows_flip: bool
    ) -> None:
        call = self.counts[module]
        self.counts[module] += 1
        for output, shadow in zip(outputs, shadows, strict=True):
            if output.dtype in NARROW:
                self.narrow.add(module)
            if output.dtype == torch.float16 and _overflows_f16(shadow):
                self.too_large.add(module)
        # A module may be called more often here than in f32, as an expert of a mixture may.
        samples = self._f32_samples.get(module, ())
        real = samples[call] if call < len(samples) else None
        if shadows and real is not None and (ours := sample(shadows[0])).shape == real.shape:
            apart = distance(widened(ours), widened(real))
            self._distances.append(_ShadowDistance(module, apart, follows_flip))

    def _heals(self, number: int, least: float) -> bool:
        """Whether the module around it agrees, as when experts get tokens in another order."""
        name = self._distances[number].module
        around = (
            e for e in self._distances[number:] if e.module and name.startswith(f"{e.module}.")
        )
        return any(each.distance <= least for each in islice(around, 1))

    @property
    def first_diverging(self) -> str | None:
        """The first module whose shadow is off the real f32 run, unless a flip explains that."""
        onsets = (thresholds.DIVERGENCE_ONSET * each.distance for each in self._distances)
        least = max([thresholds.MIN_DIVERGENCE, *onsets])
        apart = (n for n, each in enumerate(self._distances) if each.distance > least)
        first = next((self._distances[n] for n in apart if not self._heals(n, least)), None)
        return first.module if first and not first.follows_flip else None
