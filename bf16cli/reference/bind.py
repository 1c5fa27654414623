"""From an op's name or a formula, its inputs and the options to a `Computation`."""

from collections.abc import Mapping, Sequence

from bf16cli.errors import InputError
from bf16cli.formats.elements import F32
from bf16cli.ops import catalogue, contractions
from bf16cli.ops.call import Call, Variant, call_of_formula, call_of_op
from bf16cli.ops.op import Compute, Family, Op
from bf16cli.options.call import OPTIONS_OF_OPS, CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.computation import Computation
from bf16cli.reference.formula.class_targets import fit_to_classes
from bf16cli.reference.formula.computation import FormulaComputation
from bf16cli.reference.method import Method
from bf16cli.session import Session
from bf16cli.text import joined


def bind(
    name: str, inputs: Sequence[Data], session: Session[CallSettings], is_checked: bool = False
) -> Computation:
    """Reads the inputs, checks the options against the op, and returns the computation.

    `is_checked` says that a kernel's output will be judged against it. It is then exact unless the
    options ask for another method, and `name` may be a formula, whose one input is the mapping of
    its values.
    """
    _require_text(name)
    if op := contractions.find_contraction(name):
        # This engine takes a while to load, and no other op needs it.
        from bf16cli.reference.bind_contraction import bind_contraction

        method = _asked_method(session, Compute.IDEAL if is_checked else Compute.FUSED)
        return bind_contraction(op, inputs, method, session, is_checked)
    # A formula's values, if `name` is one: its only input, or none at all.
    values = inputs[0] if len(inputs) == 1 else None if inputs else {}
    if is_checked and catalogue.is_formula(name, values if isinstance(values, Mapping) else ()):
        return bind_formula(name, values, session, is_checked)
    return _bind_op(name, inputs, session, is_checked)


def bind_formula(
    formula: str,
    values: Mapping[str, Data] | None,
    session: Session[CallSettings],
    is_checked: bool = False,
) -> Computation:
    _require_text(formula)
    of_ops = OPTIONS_OF_OPS.intersection(session.settings.given) - {"steps", "accumulate"}
    if of_ops:
        raise InputError(f"`{min(of_ops)}` belongs to an op. A formula says all that it computes.")
    if not isinstance(values, Mapping):
        raise InputError('A formula takes its values as a mapping, such as {"x": x}.')
    call = call_of_formula(formula, values)
    used = {i.name: values[i.name] for i in call.inputs}
    for name in (name for name in values if name not in used):
        session.reporter.note(f"the formula does not use {name}.")
    tensors, method = session.tensors(used), _method_of(call, session, is_checked)
    return FormulaComputation(op=call.op, inputs=tensors, method=method, call=call)


def _bind_op(
    name: str, inputs: Sequence[Data], session: Session[CallSettings], is_checked: bool
) -> Computation:
    settings = session.settings
    _refuse_options_of_other_ops(catalogue.lookup(name, len(inputs)), settings)
    variant = Variant(
        settings.parameters,
        settings.backward,
        settings.from_output,
        catalogue.INPUT_KEYWORDS.intersection(settings.inputs),
        settings.reduction,
        settings.log_target,
    )
    call = call_of_op(name, len(inputs), session.fmt, variant)
    # Of the optional inputs, only the gradient can be used without being given. It is then 1.
    optional = [settings.inputs.get(str(i.keyword), 1) for i in call.inputs[len(inputs) :]]
    names = [i.name for i in call.inputs]
    tensors = session.tensors(dict(zip(names, [*inputs, *optional], strict=True)))
    if variant.backward and call.op.family is Family.REDUCTION and settings.grad is None:
        session.reporter.note(
            "without `grad` this is the gradient of each row's sum, which may be 0."
        )
    method = _method_of(call, session, is_checked)
    if call.op.twin or call.variant.is_twin:
        call, tensors = fit_to_classes(call, tensors, method, settings.ignore_index)
    return FormulaComputation(op=call.op, inputs=tensors, method=method, call=call)


def _require_text(name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"An op's name or a formula comes first, not a {type(name).__name__}.")


def _refuse_options_of_other_ops(op: Op, settings: CallSettings) -> None:
    # Where only one value of an option belongs to certain ops, the catalogue lists the option with
    # that value, as in `reduction="batchmean"`.
    for option in (*settings.given, f'reduction="{settings.reduction}"'):
        owners = [other.name for other in catalogue.OPS.values() if option in other.settings]
        if option not in catalogue.INPUT_KEYWORDS:
            owners += [other for other, own in contractions.OPTIONS.items() if option in own]
        if owners and op.name not in owners:
            raise InputError(f"{op.name} takes no `{option}`. That is for {joined(owners)}.")


def _asked_method(session: Session[CallSettings], default: Compute) -> Method:
    settings = session.settings
    compute = Compute(settings.compute or default)
    narrow = None if settings.accumulate is F32 else settings.accumulate
    return Method(session.fmt, session.rounding, compute, settings.axis, narrow)


def _method_of(call: Call, session: Session[CallSettings], is_checked: bool) -> Method:
    op, accumulator = call.op, session.settings.accumulate
    if accumulator and not (op.reduces or call.reduction):
        raise InputError(f"`accumulate` belongs to the reductions, and {op.name} is not one.")
    if is_checked and accumulator in (None, F32):
        return _asked_method(session, Compute.IDEAL)
    # PyTorch's cross_entropy has its own accumulator, so asking for one means a fused kernel.
    is_fused = accumulator and op.reduces
    return _asked_method(session, Compute.FUSED if is_fused else op.default_compute)
