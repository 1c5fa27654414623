"""Compares our runs with the script's own. If they differ, our errors are not the script's."""

from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.run import Measured
from bf16cli.commands.trace.sites import rounding_error, sample
from bf16cli.dispatch.unpacking import unpacked
from bf16cli.dispatch.values import NARROW, distance, is_plain
from bf16cli.errors import InputError


def _tolerance(ours: Tensor, wide: Tensor, dtype: Any) -> float:
    """A fused or compiled kernel of the script's may round as much as ours, but in other places."""
    is_few = ours.numel() < thresholds.FEW_VALUES
    factor = thresholds.GROSS_ROUNDINGS if is_few else thresholds.MIN_ROUNDINGS
    return factor * max(distance(ours, wide.to(ours)), rounding_error(dtype))


def _departure(name: str) -> InputError:
    return InputError(
        f"The script's own {name} differs from that of a second run on the same weights and"
        " inputs, so the errors of that run are not the script's. Look for a cache, such as"
        " autocast's, or for state that has changed between the runs."
    )


def check_loss(scripts: Tensor, ours: Tensor, wide: Tensor, dtype: Any) -> None:
    """Raises an error if a replay has another loss than the script had."""
    is_comparable = is_plain(scripts) and scripts.shape == ours.shape
    if is_comparable and distance(scripts.detach().to(ours), ours) > _tolerance(ours, wide, dtype):
        raise _departure("loss")


class ExpectedOutputs:
    """Samples of what the narrow run returned, each with how far the script's may be from it."""

    def __init__(self, measured: Measured) -> None:
        self._samples: dict[str, tuple[torch.Size, Tensor, float]] = {}
        dtype = next(key for key, name in NARROW.items() if name == measured.record.dtype)
        outputs, reference = measured.outputs, measured.reference.floats
        # Our runs draw in f32, which gives other numbers.
        for name, values in () if measured.run.has_drawn else outputs.floats.items():
            wide = reference.get(name)
            if wide is None or wide.shape != values.shape or name in outputs.python_floats:
                continue
            ours = sample(values)
            self._samples[name] = values.shape, ours, _tolerance(ours, sample(wide), dtype)

    def check(self, output: Any) -> None:
        """Raises an error if the script's own call has returned something else."""
        floats = unpacked(output, opens_caches=False).floats
        for name, (shape, ours, most) in self._samples.items():
            if name not in floats or floats[name].shape != shape:
                continue
            if distance(sample(floats[name]).to(ours), ours) > most:
                raise _departure(name)
