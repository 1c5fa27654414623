"""What the catalogue knows about an op."""

from collections.abc import Callable, Mapping
from dataclasses import field
from enum import Enum, StrEnum, auto

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.ids import Id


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
    # What a user writes in place of an op's name.
    FORMULA = "formula"


class Role(Enum):
    DATA = auto()
    # Data that is often all 0 or 1, and is exact by nature, not by an earlier rounding.
    TARGET = auto()
    GRADIENT = auto()
    # Broadcast against the data.
    WEIGHT = auto()


@fast_dataclass
class Domain:
    noun: str
    low: float
    high: float
    # What to say of a value outside it.
    advice: Callable[[float], str]


@fast_dataclass
class Input:
    # As the formulas call it.
    name: str
    role: Role = Role.DATA
    # Whether it is cast to the op's format, or keeps its own.
    is_cast: bool = True
    domain: Domain | None = None
    # The option that gives it, if its position does not.
    keyword: str | None = None


X, A, B = Input("x"), Input("a"), Input("b")
STORED_RESULT = Input("y")
GRADIENT = Input("g", Role.GRADIENT, keyword="grad")
WEIGHT = Input("w", Role.WEIGHT, keyword="weight")
POS_WEIGHT = Input("q", Role.WEIGHT, keyword="pos_weight")
BIAS = Input("b", Role.WEIGHT, keyword="bias")


@fast_dataclass
class KnownBug:
    """A mistake that is particular to an op."""

    form: str
    message: str


@fast_dataclass
class Forms:
    """The ways to write the forward or a backward pass of an op."""

    usual: str
    # Free of cancellation and early overflow in f64, and equal to the limit at infinity.
    # None if the usual form is that already.
    accurate: str | None = None
    # Forms that are as accurate and quicker, for a large input: for any targets, and for 0 or 1.
    quick: tuple[str, str] | None = None
    # The error bound of `check` allows for the forms from here to `conventions`.
    # Other forms that the frameworks compute in f32.
    in_f32: tuple[str, ...] = ()
    # Forms that a framework rounds: at each store(...), or at every step if there is none.
    pytorch: tuple[str, ...] = ()
    jax: tuple[str, ...] = ()
    mlx: tuple[str, ...] = ()
    # Forms that take another value at a kink, a NaN or an infinity, as some framework does.
    conventions: tuple[str, ...] = ()
    # Forms that GPU kernels take to use their approximate tanh or log, where the others have none.
    on_gpu: tuple[str, ...] = ()
    # The fault models of `check` try these two. Unstable forms, which cancel or overflow:
    textbook: tuple[str, ...] = ()
    # And the op's own known bugs, by the id of the cause.
    known_bugs: Mapping[Id, KnownBug] = field(default_factory=dict)
    # PyTorch's form for the last axis, if it rounds at chosen points only.
    partly_rounded: str | None = None
    # Its form along any other axis, if that rounds too.
    off_last_axis: str | None = None

    @property
    def narrow_by_system(self) -> dict[str, str]:
        pytorch = (*self.pytorch, *filter(None, [self.partly_rounded]))
        systems = {"PyTorch": pytorch, "JAX": self.jax, "MLX": self.mlx}
        return {form: system for system, forms in systems.items() for form in forms}


@fast_dataclass
class Requirement:
    holds: Callable[[Mapping[str, float]], bool]
    # Follows the op's name in a message. It may name the parameters in braces.
    complaint: str
    only_from_output: bool = False


class Extent(Enum):
    """What an op reduces, unless it is given an axis."""

    LAST_AXIS = auto()
    EVERYTHING = auto()
    # Axis 1, or the only one.
    CLASSES = auto()


@fast_dataclass
class Op:
    name: str
    family: Family
    summary: str
    forward: Forms
    backward: Forms | None = None
    from_output: Forms | None = None
    inputs: tuple[Input, ...] = (X,)
    optional_inputs: tuple[Input, ...] = ()
    parameters: Mapping[str, float] = field(default_factory=dict)
    # Where PyTorch's default for a parameter is not the one above.
    pytorch_defaults: Mapping[str, float] = field(default_factory=dict)
    requirement: Requirement | None = None
    # The forward and backward passes that replace the plain ones when a pos_weight is given.
    with_pos_weight: tuple[Forms, Forms] | None = None
    # The same loss for its other kind of target: class indexes, or log-probabilities.
    twin: "Op | None" = None
    # The settings that it takes and most ops do not, as a message writes them.
    settings: tuple[str, ...] = ()
    takes_integers: bool = False
    # None for an op that works element by element.
    reduces: Extent | None = None
    gives_one_per_row: bool = False
    # The framework whose way to compute it `op` follows by default.
    system: str | None = "MindSpore"
    # The detectors of `op` that it needs beside the general ones.
    findings: tuple[Id, ...] = ()

    @property
    def default_compute(self) -> Compute:
        return Compute.STEPWISE if self.family in (Family.LOSS, Family.FORMULA) else Compute.FUSED
