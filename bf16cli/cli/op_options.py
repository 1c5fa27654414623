"""The options with which `op` and `check` choose what an op computes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from bf16cli.cli.options import choices, number_option
from bf16cli.errors import InputError
from bf16cli.formats.elements import F32, FLOAT_FORMATS, Format, choose_format
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.records import Compute

if TYPE_CHECKING:
    from bf16cli.analysis.jobs.problem import Problem
    from bf16cli.cli.session import Session

OpName = Annotated[str, Argument(metavar="NAME", help="An op from `bf16 ops`.")]
OpInputs = Annotated[
    list[str],
    Argument(metavar="INPUT...", help="A file, - for stdin, values such as 1,2,3, or all."),
]
Steps = Annotated[bool, Option("--steps", help="Trace the formula step by step.")]


class Reduction(StrEnum):
    MEAN = "mean"
    SUM = "sum"
    NONE = "none"


@dataclass(frozen=True)
class OpOptions:
    compute: Annotated[
        Compute | None,
        Option(
            metavar=choices(*Compute), help="Round the f32 result, every step, or the exact value."
        ),
    ] = None
    alpha: Annotated[str | None, Option(metavar="X", help="The op's alpha.")] = None
    beta: Annotated[str | None, Option(metavar="X", help="The op's beta.")] = None
    backward: Annotated[bool, Option("--backward", help="Compute the gradient.")] = False
    grad: Annotated[
        str | None, Option(metavar="INPUT", help="The incoming gradient. Default: 1.")
    ] = None
    from_output: Annotated[
        bool, Option("--from-output", help="The gradient's input is the forward result.")
    ] = False
    reduction: Annotated[
        Reduction | None,
        Option(metavar=choices(*Reduction), help="How a loss is reduced. Default: mean."),
    ] = None
    weight: Annotated[
        str | None, Option(metavar="INPUT", help="The weight of a loss or a norm.")
    ] = None
    pos_weight: Annotated[
        str | None, Option(metavar="INPUT", help="The weight of positive targets.")
    ] = None
    axis: Annotated[int | None, Option(metavar="N", help="The axis of a reduction.")] = None
    accumulate: Annotated[
        str | None,
        Option(metavar=choices("f32", "bf16"), help="A reduction's accumulator. Default: f32."),
    ] = None
    eps: Annotated[str | None, Option(metavar="X", help="A norm's epsilon. Default: 1e-5.")] = None

    def problem(
        self,
        name: str,
        operands: list[str],
        session: "Session",
        fmt: Format,
        rounding: Rounding,
        default_compute: Compute | None = None,
    ) -> "Problem":
        from bf16cli.analysis.jobs.problem import op_problem
        from bf16cli.ops.call import Variant, bind

        if self.grad is not None and not self.backward:
            raise InputError("--grad belongs to a gradient. Add --backward.")
        written = {"alpha": self.alpha, "beta": self.beta, "eps": self.eps}
        numbers = {key: number_option(f"--{key}", text) for key, text in written.items()}
        variant = Variant(
            {key: number for key, number in numbers.items() if number is not None},
            self.backward,
            self.from_output,
            self.weight is not None,
            self.pos_weight is not None,
            self.reduction and self.reduction.value,
        )
        call = bind(name, len(operands), fmt, variant)
        if self.accumulate and not call.op.totals:
            raise InputError(
                f"--accumulate belongs to the reductions, and {call.op.name} is not one."
            )
        accumulator = choose_format(self.accumulate or F32.name, FLOAT_FORMATS)
        narrow = None if accumulator is F32 else accumulator
        grad = "1" if self.backward and self.grad is None else self.grad
        extras = {"g": grad, "w": self.weight, "q": self.pos_weight}
        given = dict(zip(call.inputs, operands, strict=True)) | extras
        tensors = session.tensors({role: text for role, text in given.items() if text is not None})
        compute = self.compute or (None if narrow else default_compute)
        return op_problem(call, tensors, fmt, rounding, compute, self.axis, narrow)
