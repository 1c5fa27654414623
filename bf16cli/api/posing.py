"""From a name or a formula, inputs and options to a call on tensors."""

from collections.abc import Mapping, Sequence

from bf16cli.api.options.shared import Data
from bf16cli.api.workspace import Workspace
from bf16cli.engine.problem import Method
from bf16cli.errors import InputError
from bf16cli.formats.elements import F32
from bf16cli.ops import catalogue
from bf16cli.ops.call import Call, Variant, bind, bind_formula
from bf16cli.ops.op import Compute
from bf16cli.tensors.tensor import Tensor


def _require_text(name: object) -> None:
    if not isinstance(name, str):
        raise InputError(f"An op's name or a formula comes first, not a {type(name).__name__}.")


def bind_op(name: str, inputs: Sequence[Data], space: Workspace) -> tuple[Call, dict[str, Tensor]]:
    _require_text(name)
    settings = space.settings
    variant = Variant(
        {key: value for key, value in settings.items() if key in catalogue.PARAMETERS},
        settings.get("backward", False),
        settings.get("from_output", False),
        catalogue.INPUT_KEYWORDS.intersection(settings),
        settings.get("reduction"),
    )
    call = bind(name, len(inputs), space.fmt, variant)
    # Only the gradient can be among the inputs without having been given.
    optional = [settings.get(str(i.keyword), 1) for i in call.inputs[len(inputs) :]]
    names = [i.name for i in call.inputs]
    return call, space.tensors(dict(zip(names, [*inputs, *optional], strict=True)))


def bind_formula_inputs(
    formula: str, values: Mapping[str, Data], space: Workspace
) -> tuple[Call, dict[str, Tensor]]:
    _require_text(formula)
    if not isinstance(values, Mapping):
        raise InputError('A formula takes its values as a mapping, such as {"x": x}.')
    call = bind_formula(formula, values)
    used = {i.name: values[i.name] for i in call.inputs}
    for name in (name for name in values if name not in used):
        space.host.note(f"the formula does not use {name}.")
    return call, space.tensors(used)


def method_of(call: Call, space: Workspace, default: Compute | None = None) -> Method:
    """`default` replaces the op's own way to compute, unless an accumulator is asked for."""
    settings, op = space.settings, call.op
    if "accumulate" in settings and not op.reduces:
        raise InputError(f"`accumulate` belongs to the reductions, and {op.name} is not one.")
    narrow = None if settings.get("accumulate") is F32 else settings.get("accumulate")
    compute = settings.get("compute") or (None if narrow else default) or op.default_compute
    return Method(space.fmt, space.rounding, Compute(compute), settings.get("axis"), narrow)
