"""From a name or a formula, inputs and options to a call on tensors."""

from collections.abc import Mapping, Sequence

from bf16cli.errors import InputError
from bf16cli.formats.elements import F32
from bf16cli.ops import catalogue, contractions
from bf16cli.ops.call import Call, Variant, bind, bind_formula
from bf16cli.ops.op import Compute, Family, Op
from bf16cli.options.call import OPTIONS_OF_OPS, CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.formula.class_targets import fit_to_classes
from bf16cli.reference.method import Method
from bf16cli.session import Session
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import joined


def _require_text(name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"An op's name or a formula comes first, not a {type(name).__name__}.")


def _asked(session: Session[CallSettings]) -> list[str]:
    """The options that are given and not off, as a message writes them."""
    return [*session.settings.given, f'reduction="{session.settings.reduction}"']


def _refuse_settings_of_other_ops(op: Op, session: Session[CallSettings]) -> None:
    for setting in _asked(session):
        owners = [other.name for other in catalogue.OPS.values() if setting in other.settings]
        if setting not in catalogue.INPUT_KEYWORDS:
            owners += [
                other for other, options in contractions.OPTIONS.items() if setting in options
            ]
        if owners and op.name not in owners:
            raise InputError(f"{op.name} takes no `{setting}`. That is for {joined(owners)}.")


def bind_op(
    name: str, inputs: Sequence[Data], session: Session[CallSettings]
) -> tuple[Call, dict[str, Tensor]]:
    _require_text(name)
    settings = session.settings
    _refuse_settings_of_other_ops(catalogue.lookup(name, len(inputs)), session)
    variant = Variant(
        settings.parameters,
        settings.backward,
        settings.from_output,
        catalogue.INPUT_KEYWORDS.intersection(settings.inputs),
        settings.reduction,
        settings.log_target,
    )
    call = bind(name, len(inputs), session.fmt, variant)
    # Of the optional inputs, only the gradient can be used without being given. It is then 1.
    optional = [settings.inputs.get(str(i.keyword), 1) for i in call.inputs[len(inputs) :]]
    names = [i.name for i in call.inputs]
    tensors = session.tensors(dict(zip(names, [*inputs, *optional], strict=True)))
    if variant.backward and call.op.family is Family.REDUCTION and settings.grad is None:
        session.reporter.note(
            "without `grad` this is the gradient of each row's sum, which may be 0."
        )
    if call.op.twin or call.variant.is_twin:
        return fit_to_classes(call, tensors, method_of(call, session), settings.ignore_index)
    return call, tensors


def bind_op_or_formula(
    text: str, inputs: Sequence[Data], session: Session[CallSettings]
) -> tuple[Call, dict[str, Tensor]]:
    """A formula's one input is the mapping of its values."""
    _require_text(text)
    values = inputs[0] if len(inputs) == 1 else None if inputs else {}
    if not catalogue.is_formula(text, values if isinstance(values, Mapping) else ()):
        return bind_op(text, inputs, session)
    for setting in sorted(OPTIONS_OF_OPS.intersection(_asked(session)) - {"steps", "accumulate"}):
        raise InputError(f"`{setting}` belongs to an op. A formula says all that it computes.")
    return bind_formula_inputs(text, values, session)


def bind_formula_inputs(
    formula: str, values: Mapping[str, Data] | None, session: Session[CallSettings]
) -> tuple[Call, dict[str, Tensor]]:
    _require_text(formula)
    if not isinstance(values, Mapping):
        raise InputError('A formula takes its values as a mapping, such as {"x": x}.')
    call = bind_formula(formula, values)
    used = {i.name: values[i.name] for i in call.inputs}
    for name in (name for name in values if name not in used):
        session.reporter.note(f"the formula does not use {name}.")
    return call, session.tensors(used)


def asked_method(session: Session[CallSettings], default: Compute) -> Method:
    settings = session.settings
    compute = Compute(settings.compute or default)
    narrow = None if settings.accumulate is F32 else settings.accumulate
    return Method(session.fmt, session.rounding, compute, settings.axis, narrow)


def method_of(call: Call, session: Session[CallSettings], default: Compute | None = None) -> Method:
    """`default` replaces the op's own way to compute, unless a narrow accumulator is asked for."""
    op, accumulator = call.op, session.settings.accumulate
    if accumulator and not (op.reduces or call.reduction):
        raise InputError(f"`accumulate` belongs to the reductions, and {op.name} is not one.")
    if default and accumulator in (None, F32):
        return asked_method(session, default)
    # PyTorch's cross_entropy has its own accumulator, so another one makes another kernel.
    return asked_method(
        session, Compute.FUSED if accumulator and op.reduces else op.default_compute
    )
