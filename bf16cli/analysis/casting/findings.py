"""What `scan` notices by itself."""

from collections.abc import Iterator, Sequence

from bf16cli.analysis.casting.census import Census
from bf16cli.analysis.casting.records import Effect, TensorScan
from bf16cli.analysis.records import Finding
from bf16cli.formats.elements import BF16, Format
from bf16cli.formats.printing import brief
from bf16cli.text import counted, percent

SUBNORMAL_SHARE = 0.01


def range_findings(rows: Sequence[TensorScan], total: Effect, fmt: Format) -> Iterator[Finding]:
    wider = "" if fmt is BF16 else ", or use bf16"

    def finding(kind: str, what: str, why: str) -> Finding:
        count, worst = getattr(total, kind), max(rows, key=lambda row: getattr(row.effect, kind))
        most = getattr(worst.effect, kind)
        where = f" ({'all' if most == count else f'{most:,}'} in {worst.name})" * (len(rows) > 1)
        verb = what.format(s="s" * (count == 1))
        return Finding(kind, count, f"{counted(count, 'value')} {verb}{where}{why}{wider}.")

    if total.overflow:
        why = f": {fmt.name} ends at {brief(fmt.max_value)}. Scale the data down"
        yield finding("overflow", f"overflow{{s}} to {fmt.overflow_name}", why)
    if total.nan or total.inf:
        held = f"The input already holds {total.nan:,} NaN and {total.inf:,} inf."
        message = f"{held} The fault lies before the cast."
        yield Finding("nonfinite-input", total.nan + total.inf, message)
    if total.underflow:
        yield finding("underflow", "underflow{s} to zero", ". If that matters, scale the data up")
    if total.subnormal >= max(1, SUBNORMAL_SHARE * total.count):
        why = ". Those keep fewer digits, and some hardware flushes them. Scale the data up"
        yield finding("subnormal", "become{s} subnormal", why)


def precision_findings(total: Effect, census: Census, update: float | None) -> Iterator[Finding]:
    fmt = census.fmt
    if not census.sums["fractions"] and census.sums["error"] and total.distinct_after:
        yield Finding(
            "integers-collide",
            total.count,
            f"These are integers, and {fmt.name} skips some above {2 / fmt.epsilon:,.0f}: only"
            f" {counted(total.distinct_after, 'distinct value is', 'distinct values are')} left."
            " Keep positions and counts in an integer type or f32.",
        )
    if total.stuck and update:
        yield Finding(
            "lost-update",
            total.stuck,
            f"A step of {brief(update)} cannot move {percent(total.stuck / total.count)} of the"
            f" values ({total.stuck:,}). Keep master weights in f32, or round stochastically.",
        )
