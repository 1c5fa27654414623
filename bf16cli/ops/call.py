"""An op with its options settled: which formulas run, on which names, and what is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from bf16cli.errors import InputError
from bf16cli.formats.elements import INTEGER_FORMATS, Format
from bf16cli.ops import catalogue
from bf16cli.ops.records import Family, Form, Op, Pass
from bf16cli.text import counted


@dataclass(frozen=True)
class Variant:
    """The user's choices that decide which formula of an op applies."""

    parameters: Mapping[str, float] = field(default_factory=dict)
    backward: bool = False
    from_output: bool = False
    weight: bool = False
    pos_weight: bool = False
    reduction: str | None = None


@dataclass(frozen=True)
class Call:
    op: Op
    variant: Variant
    forms: Pass
    inputs: tuple[str, ...]
    parameters: Mapping[str, float]
    # How a loss is reduced to one number, if it is.
    reduction: str | None = None


def _one_more_step(forms: Pass, step: str) -> Pass:
    def extended(form: Form) -> Form:
        parts, separator, last = form.formula.rpartition("; ")
        return replace(form, formula=f"{parts}{separator}({last}){step}")

    textbook = tuple(map(extended, forms.textbook))
    return Pass(extended(forms.usual), extended(forms.accurate), textbook)


def _choose_pass(op: Op, variant: Variant) -> Pass:
    if variant.pos_weight:
        if op.with_pos_weight is None:
            raise InputError(f"{op.name} takes no --pos-weight; only bce_with_logits does.")
        return op.with_pos_weight[variant.backward]
    if not variant.backward:
        return op.forward
    if op.backward is None:
        raise InputError(f"{op.name} has no gradient here. Drop --backward.")
    if not variant.from_output:
        return op.backward
    if op.from_output is None:
        others = ", ".join(other.name for other in catalogue.OPS.values() if other.from_output)
        raise InputError(f"{op.name} has no gradient from its output. These do: {others}.")
    return op.from_output


def _settle_parameters(op: Op, variant: Variant) -> dict[str, float]:
    for name, value in variant.parameters.items():
        if name not in op.parameters:
            takes = " and ".join(f"--{known}" for known in op.parameters) or "no parameter"
            raise InputError(f"{op.name} has no --{name}: it takes {takes}.")
        if math.isnan(value):
            raise InputError(f"--{name} must be a number, not NaN.")
    values = {**op.parameters, **variant.parameters}
    if op.name in ("clip", "clip_v2") and values["beta"] < values["alpha"]:
        raise InputError(
            f"{op.name} needs beta >= alpha, but alpha is {values['alpha']:g}"
            f" and beta is {values['beta']:g}."
        )
    if op.name in ("relu", "elu") and variant.from_output and values["alpha"] < 0:
        raise InputError(
            f"{op.name} from its output needs alpha >= 0: otherwise y does not tell x's sign."
        )
    if op.name == "soft_relu" and values["alpha"] == 0:
        raise InputError("soft_relu divides by alpha, so --alpha must not be 0.")
    if values.get("eps", 0) < 0:
        raise InputError("--eps must not be negative.")
    return values


def bind(name: str, input_count: int, fmt: Format, variant: Variant) -> Call:
    op = catalogue.lookup(name, input_count)
    if variant.from_output and not variant.backward:
        raise InputError("--from-output belongs to a gradient. Add --backward.")
    if catalogue.normal_name(name).endswith(catalogue.FROM_OUTPUT_SUFFIX):
        variant = replace(variant, from_output=True)
    if fmt in INTEGER_FORMATS and (variant.backward or not op.takes_integers):
        raise InputError(f"{fmt.name} works only with the forward pass of relu, linear and clip.")
    if variant.weight and not op.takes_weight:
        raise InputError(f"{op.name} takes no --weight; the losses and the norms do.")
    if variant.reduction and op.family is not Family.LOSS:
        raise InputError(f"--reduction belongs to the losses, and {op.name} is not one.")
    forms = _choose_pass(op, variant)
    inputs = ("y",) if variant.backward and variant.from_output else op.inputs
    if input_count != len(inputs):
        raise InputError(
            f"{op.name} takes {counted(len(inputs), 'input')} ({', '.join(inputs)}),"
            f" but got {input_count}. Join several values of one input with commas: 1,2,3"
        )
    if variant.weight:
        forms = _one_more_step(forms, "*w")
    reduction = (variant.reduction or "mean") if op.family is Family.LOSS else None
    if variant.backward and reduction == "mean":
        forms = _one_more_step(forms, "/n")
    is_reduced = not variant.backward and reduction != "none"
    parameters = _settle_parameters(op, variant)
    return Call(op, variant, forms, inputs, parameters, reduction if is_reduced else None)
