"""What `scan` notices by itself. Each finding is one function, listed in FINDINGS."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bf16cli.formats.elements import BF16, Format
from bf16cli.formats.printing import brief
from bf16cli.records.common import Finding
from bf16cli.records.scan import Effect, TensorScan
from bf16cli.text import counted, listed, percent

# A few subnormal values lie in the tail of any healthy tensor.
_SUBNORMAL_SHARE = 0.01


@dataclass(frozen=True)
class Scanned:
    rows: Sequence[TensorScan]
    total: Effect
    # The tensors that hold only integers, some of which change.
    integral: Sequence[TensorScan]
    fmt: Format
    update: float | None

    def out_of_range(
        self, count_of: Callable[[Effect], int], what: str, why: str
    ) -> tuple[int, str]:
        """`what` is a verb phrase, in which {s} makes the verb agree."""
        count, worst = count_of(self.total), max(self.rows, key=count_of)
        most = "all" if count_of(worst) == count else f"{count_of(worst):,}"
        where = f" ({most} in {worst.name})" * (len(self.rows) > 1)
        wider = ", or use bf16" * (self.fmt.max_value < BF16.max_value)
        return (
            count,
            f"{counted(count, 'value')} {what.format(s='s' * (count == 1))}{where}{why}{wider}.",
        )

    @property
    def end(self) -> str:
        return f": {self.fmt.name} ends at {brief(self.fmt.max_value)}. Scale the data down"


def _overflow(seen: Scanned) -> tuple[int, str]:
    what = f"overflow{{s}} to {seen.fmt.overflow_name}"
    return seen.out_of_range(lambda effect: effect.overflow, what, seen.end)


def _clipped(seen: Scanned) -> tuple[int, str]:
    return seen.out_of_range(lambda effect: effect.clipped, "get{s} clipped", seen.end)


def _nonfinite_input(seen: Scanned) -> tuple[int, str]:
    nan, inf = seen.total.nan, seen.total.inf
    held = f"The input already holds {nan:,} NaN and {inf:,} inf."
    return nan + inf, f"{held} Unless that is a mask, the fault lies before the cast."


def _underflow(seen: Scanned) -> tuple[int, str]:
    why = ". If that matters, scale the data up"
    return seen.out_of_range(lambda effect: effect.underflow, "underflow{s} to zero", why)


def _subnormal(seen: Scanned) -> tuple[int, str]:
    why = ". Those keep fewer digits, and some hardware flushes them. Scale the data up"
    count, message = seen.out_of_range(lambda effect: effect.subnormal, "become{s} subnormal", why)
    return count * (count >= _SUBNORMAL_SHARE * seen.total.count), message


def _integers_collide(seen: Scanned) -> tuple[int, str]:
    rows = [row for row in seen.integral if row.distinct_after]
    left = sum(row.distinct_after or 0 for row in rows)
    which = "These" if len(seen.rows) == 1 else f"The values of {listed([r.name for r in rows], 3)}"
    return sum(row.count for row in rows), (
        f"{which} are integers, and {seen.fmt.name} skips some above {2 / seen.fmt.epsilon:,.0f}:"
        f" only {counted(left, 'distinct value is', 'distinct values are')} left."
        " Keep positions and counts in an integer type or f32."
    )


def _lost_update(seen: Scanned) -> tuple[int, str]:
    stuck = (seen.total.stuck or 0) * bool(seen.update)
    return stuck, (
        f"A step of {brief(seen.update or 0)} cannot move {percent(stuck / seen.total.count)} of"
        f" the values ({stuck:,}). Keep master weights in f32, or round stochastically."
    )


# Each gives how many values it concerns, perhaps none, and its message.
FINDINGS: dict[str, Callable[[Scanned], tuple[int, str]]] = {
    "overflow": _overflow,
    "clipped": _clipped,
    "nonfinite-input": _nonfinite_input,
    "underflow": _underflow,
    "subnormal": _subnormal,
    "integers-collide": _integers_collide,
    "lost-update": _lost_update,
}


def findings_of(seen: Scanned) -> list[Finding]:
    found = (Finding(name, *find(seen)) for name, find in FINDINGS.items() if seen.total.count)
    return [finding for finding in found if finding.count]
