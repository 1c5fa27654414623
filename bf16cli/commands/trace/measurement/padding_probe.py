"""Shows which rows of a call's outputs belong to some positions of an input, by changing those."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.dispatch.repeatable_call import RepeatableCall
from bf16cli.dispatch.runs import NarrowRun


def _with_other_values(values: Tensor, positions: Tensor) -> Tensor:
    """Every vocabulary has the tokens 0 and 1."""
    other = (values != 1).to(values.dtype)
    if values.is_floating_point():
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        size = float(values[~positions].float().square().mean().sqrt())
        other = (noise * (size if 0 < size < math.inf else 1)).to(values)
    return other.where(positions.reshape(*positions.shape, *[1] * (values.dim() - 2)), values)


def _row_changes(after: Tensor, before: Tensor) -> Tensor:
    """Relative to each row's size. NaN for a row that is not finite, and so shows nothing."""
    sizes = torch.maximum(before.abs().amax(-1), after.abs().amax(-1)).float()
    changes = (after - before).abs().amax(-1).float() / sizes.masked_fill(sizes == 0, 1)
    return changes.where(sizes.isfinite(), math.nan)


def moves_only(changes: Tensor, rows: Tensor) -> bool:
    """Whether all of these rows have changed, and the others by no more than rounding may."""
    if rows.shape != changes.shape:
        return False
    rows = rows.to(changes.device)
    inside, outside = changes[rows], changes[~rows]
    noise = float(outside.nan_to_num(0.0).max()) if outside.numel() else 0.0
    is_moved = inside > thresholds.PADDING_CHANGE_FACTOR * noise
    return bool(is_moved.any() and (is_moved | inside.isnan()).all())


class Probe:
    """Runs a call again with other values at some positions of one input."""

    def __init__(self, call: RepeatableCall) -> None:
        self._call = call
        self._before: Mapping[str, Tensor] | None = None

    def _outputs(self) -> Mapping[str, Tensor]:
        floats = self._call.run(NarrowRun(follows_modules=False)).floats
        return {name: v.detach() for name, v in floats.items() if v.dim() == 3 and v.numel()}

    def changes(self, given: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """How far each row of each output moves. Nothing, if the model refuses the new values."""
        narrow, key = self._call.narrow, id(given)
        if key not in narrow:
            return {}
        before = self._before = self._before or self._outputs()
        own = narrow[key]
        try:
            narrow[key] = _with_other_values(own, positions.to(own.device))
            after = self._outputs()
        except Exception:
            return {}
        finally:
            narrow[key] = own
        alike = (
            name for name in before if name in after and after[name].shape == before[name].shape
        )
        return {name: _row_changes(after[name], before[name]) for name in alike}
