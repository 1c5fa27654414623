"""Finds the values of an output that a mask has filled, or added a large constant to."""

from torch import Tensor

from bf16cli.commands.trace.values import finite_part

# Masks in use run from -100 to f32's lowest number. A probability of 1 among tiny ones is no mask.
_LEAST_MASK = 100
# Up to three masks may be added to one value, so the masked values are within this factor.
_SPREAD = 4
# No other value may come within this factor of the largest. About a third of normal values lie
# between 1/16 and 1/4 of their largest, so 64 of them leave that range empty once in 1e11 times.
_GAP, _ENOUGH_FOR_GAP = 16, 64
# Fewer values need a wider gap. Of two normal values, one is this much smaller once in 200 times.
_WIDE_GAP = 256


def masked_places(values: Tensor) -> Tensor | None:
    """Where the values are of one large size, with all the others far below it."""
    sizes, masked = finite_part(values).abs(), None
    gap = _GAP if sizes.numel() >= _ENOUGH_FOR_GAP else _WIDE_GAP
    # An output may have masks of several sizes.
    while (largest := sizes.max()) >= _LEAST_MASK:
        is_large = sizes > largest / _SPREAD
        sizes = sizes.masked_fill(is_large, 0)
        if sizes.max() > largest / gap:
            break
        if masked is not None and not sizes.any():
            # These are the values themselves, and nothing would be left without them.
            break
        masked = is_large if masked is None else masked | is_large
    return masked
