"""What `op` and `eval` notice by themselves. Each finding is one class, listed in WATCHES."""

from bf16cli.commands.op.findings import digits, losses, ranges, sums
from bf16cli.commands.op.findings.detector import Watch
from bf16cli.formats.elements import IntegerFormat
from bf16cli.reference.formula.bound_call import BoundCall

# In the order of a report.
WATCHES = (
    sums.SumOverflow,
    sums.RowSum,
    sums.StalledSum,
    sums.RoundedNormaliser,
    sums.NarrowTotal,
    losses.NotLogProbabilities,
    losses.CloseDistributions,
    losses.SaturatedProbability,
    losses.EpsilonUnderflow,
    digits.SaturatedOutput,
    digits.VanishingGradient,
    digits.Absorption,
    ranges.IntegerSaturation,
    ranges.InputOverflow,
    ranges.Overflow,
    ranges.NewNan,
    digits.Cancellation,
    ranges.Underflow,
    digits.InputRounding,
)


def watches_for(bound_call: BoundCall) -> dict[str, Watch]:
    if isinstance(bound_call.fmt, IntegerFormat):
        return {ranges.IntegerSaturation.id: ranges.IntegerSaturation()}
    return {w.id: w() for w in WATCHES if w.is_general or w.id in bound_call.call.op.findings}
