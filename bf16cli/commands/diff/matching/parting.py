"""Where two sides that differ part, and what can be said of why."""

from dataclasses import dataclass, field

from bf16cli.commands.diff.matching.frontier import Frontier
from bf16cli.commands.diff.record import Place, Sides
from bf16cli.report.records import Finding


@dataclass
class Parting:
    last: Sides[Place | None]
    first: Sides[Place | None]
    # B's node at which the gap shows.
    node: int | None = None
    weight: Sides[str | None] | None = None
    findings: list[Finding] = field(default_factory=list)


def parting_of(sides: Sides[Frontier]) -> Parting:
    a, b = sides.a, sides.b
    last_a = a.last
    twin = None if b.last is None else b.twins.agreeing.get(b.last)
    # What agrees must not come after what differs.
    if twin and (a.first is None or a.maker(twin.node) <= a.first):
        last_a = a.maker(twin.node)
    last, first = Sides(a.place(last_a), b.place(b.last)), Sides(a.place(a.first), b.place(b.first))
    return Parting(last, first, b.first)
