"""Whether smoothing has wiped out weights, which shows only once its scales are taken out.

Smoothing gives some columns' precision to others, so the format's usual limits do not hold here.
"""

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.quantised.format_cost import Cost
from bf16cli.commands.compare.quantised.parts import BadPart, Damage, PartKind


def lost_weights(error: float, cost: Cost | None, count: int, span: float) -> Damage:
    """`error` and `cost` are those of the restored tensor, against the original.

    `span` is the largest of the moved factors divided by the least.
    """
    explained = cost.explained if cost else 0.0
    limit = max(thresholds.MAX_SMOOTHED_RATIO * explained, thresholds.KEPT_ERROR)
    if error > min(limit, thresholds.LOST_ERROR):
        return Damage(count, BadPart(PartKind.TENSOR, 0, error, explained, None))
    if cost and span > thresholds.EXTREME_SPAN:
        for damage in cost.damage.values():
            if damage.worst and damage.worst.error > thresholds.LOST_ERROR:
                return damage
    return Damage()
