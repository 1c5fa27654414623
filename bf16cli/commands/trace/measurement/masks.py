"""Finds the values of an output that a mask has filled, or added a large constant to."""

from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.dispatch.values import finite_part


def masked_elements(values: Tensor) -> Tensor | None:
    """Marks the values that share one large size, if all the others are far below it."""
    sizes, masked = finite_part(values).abs(), None
    separation = thresholds.MASK_SEPARATION_ON_FEW
    if sizes.numel() >= thresholds.MIN_VALUES_FOR_MASK_SEPARATION:
        separation = thresholds.MASK_SEPARATION
    # An output may have masks of several sizes.
    while (largest := sizes.max()) >= thresholds.MIN_MASK_SIZE:
        is_large = sizes > largest / thresholds.MASK_SIZE_RANGE
        sizes = sizes.masked_fill(is_large, 0)
        if sizes.max() > largest / separation:
            break
        if masked is not None and not sizes.any():
            # Only zeros would be left, so these are the real values and not another mask.
            break
        masked = is_large if masked is None else masked | is_large
    return masked
