"""Whether smoothing has wiped out weights, which shows only once its scales are taken out.

Smoothing gives some columns' precision to others, so the format's usual limits do not hold here.
"""

from bf16cli.commands.compare.format_cost import Cost, Excess, Faults

# How many times a plain cast's error a weight may have. Log-normal factors with a deviation of
# 0.7, which span 50 times, reached 2.7 in MXFP4. In fp8 they cost nothing.
_LIMIT = 4.0
# Smoothing costs 8-bit integers many times their small error. Under a tenth, about what NVFP4
# costs, the weights are still there.
_KEPT = 0.1
# At this error, half of the squared norm is gone.
_LOST = 0.5**0.5
# Sound factors cost a 4-bit format a few whole columns. They are roots of activations, so this
# span takes activations that differ by 2^24, as a missing clamp lets them.
_EXTREME_SPAN = 2.0**12


def lost_weights(error: float, cost: Cost | None, count: int, span: float) -> Faults:
    """`error` and `cost` are in the original's terms. `span` is the largest factor by the least."""
    explained = cost.explained if cost else 0.0
    if error > min(max(_LIMIT * explained, _KEPT), _LOST):
        return Faults(count, Excess("tensor", 0, error, explained, None))
    if cost and span > _EXTREME_SPAN:
        for faults in cost.faults.values():
            if faults.worst and faults.worst.error > _LOST:
                return faults
    return Faults()
