"""What the catalogue knows about an op."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum


class Compute(StrEnum):
    FUSED = "fused"
    STEPWISE = "stepwise"
    IDEAL = "ideal"


class Family(StrEnum):
    ACTIVATION = "activation"
    LOSS = "loss"
    ARITHMETIC = "arithmetic"
    COMPARISON = "comparison"
    MATH = "math"
    REDUCTION = "reduction"


@dataclass(frozen=True)
class Total:
    """A named pass over each row, which the later formulas of a reduction can use."""

    name: str
    kind: str  # max, sum or running (a cumulative sum)
    term: str


@dataclass(frozen=True)
class Form:
    """One way to write an op."""

    formula: str
    totals: tuple[Total, ...] = ()


@dataclass(frozen=True)
class Pass:
    """The forward or a backward pass of an op."""

    usual: Form
    # Free of cancellation and early overflow in f64, and equal to the limit at infinity.
    accurate: Form
    # Other ways in which kernels write it. The diagnosis tries each.
    textbook: tuple[Form, ...] = ()
    # Where a framework rounds at chosen points only, that form stands for `stepwise`.
    partly_rounded: Form | None = None


def written(formula: str, accurate: str | None = None, textbook: tuple[str, ...] = ()) -> Pass:
    return Pass(Form(formula), Form(accurate or formula), tuple(map(Form, textbook)))


@dataclass(frozen=True)
class Op:
    name: str
    family: Family
    summary: str
    forward: Pass
    backward: Pass | None = None
    from_output: Pass | None = None
    inputs: tuple[str, ...] = ("x",)
    parameters: Mapping[str, float] = field(default_factory=dict)
    # The forward and backward passes that replace the plain ones when a pos_weight is given.
    with_pos_weight: tuple[Pass, Pass] | None = None
    takes_weight: bool = False
    takes_integers: bool = False
    system: str = "MindSpore"
    findings: tuple[str, ...] = ()

    @property
    def totals(self) -> tuple[Total, ...]:
        return self.forward.usual.totals

    @property
    def default_compute(self) -> Compute:
        return Compute.STEPWISE if self.family is Family.LOSS else Compute.FUSED
