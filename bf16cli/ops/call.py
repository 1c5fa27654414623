"""An op with its options settled: which of its formulas run, and which inputs they take."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field, replace

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import INTEGER_FORMATS, Format
from bf16cli.ops import catalogue, chains
from bf16cli.ops.expression import Formula, Node, apply, literal, name, rewritten, substitute, walk
from bf16cli.ops.op import (
    BIAS,
    GRADIENT,
    POS_WEIGHT,
    STORED_RESULT,
    WEIGHT,
    Extent,
    Family,
    Forms,
    Input,
    Op,
)
from bf16cli.ops.parser import parse
from bf16cli.ops.unstable_forms import accurate_nodes
from bf16cli.text import counted, joined


@fast_dataclass
class Variant:
    """The user's choices that decide which formula of an op applies."""

    parameters: Mapping[str, float] = field(default_factory=dict)
    backward: bool = False
    from_output: bool = False
    # The keywords of the optional inputs that are given.
    keywords: frozenset[str] = frozenset()
    reduction: str | None = None
    # The target is of the kind that the op's twin takes.
    is_twin: bool = False


@fast_dataclass
class Divisor:
    """What a loss's total is divided by, which its forms call `n`."""

    # Computed from the weights as given, and from the weights as cast.
    given: float
    cast: float
    # As PyTorch keeps it in the format. The forms call this `stored_n`.
    stored: float


@fast_dataclass
class NarrowForm:
    """A formula as a framework computes it. It rounds every step, or only each store(...)."""

    root: Node
    system: str
    rounds_each_step: bool


@fast_dataclass
class Call:
    op: Op
    variant: Variant
    forms: Forms
    inputs: tuple[Input, ...]
    parameters: Mapping[str, float]
    # How a loss is reduced to one number, if it is.
    reduction: str | None = None
    # Whether the formulas end in that reduction, or give a loss for each element.
    ends_reduced: bool = False
    # None where `n` is the number of elements.
    divisor: Divisor | None = None
    # The inputs that are one number beside arrays. A framework treats those as it does literals.
    scalars: Mapping[str, float] = field(default_factory=dict)

    @property
    def is_formula(self) -> bool:
        return self.op.family is Family.FORMULA

    @property
    def formula(self) -> Formula:
        return replace(self._parsed(self.forms.usual), root=self.node(self.forms.usual))

    @property
    def accurate(self) -> Node:
        root = self.node(self.forms.accurate or self.forms.usual)
        return accurate_nodes(root)[root] if self.is_formula else root

    def _parsed(self, form: str) -> Formula:
        return parse(form, frozenset(i.name for i in self.inputs) if self.is_formula else None)

    def node(self, form: str) -> Node:
        """One of the forms, with the steps that the options add to it."""
        parsed = self._parsed(form)
        root = parsed.root
        if self.is_formula:
            return root
        if WEIGHT not in self.inputs:
            root = rewritten(root, _unweighted) if WEIGHT.name in parsed.names else root
        elif WEIGHT.name not in parsed.names:
            root = apply("mul", root, name(WEIGHT.name))
        if BIAS in self.inputs and not self.variant.backward:
            root = apply("add", apply("store", root) if "store(" in form else root, name(BIAS.name))
        is_mean = self.op.family is Family.LOSS and self.variant.reduction in (None, "mean")
        if is_mean and self.variant.backward and not self.divisor:
            root = apply("div", root, name("n"))
        return self._reduced(root, form) if self.reduction and self.ends_reduced else root

    def _reduced(self, losses: Node, form: str) -> Node:
        is_pytorch = form in (self.forms.partly_rounded, self.forms.off_last_axis)
        if self.reduction == "batchmean":
            return apply("div", apply("sum", apply("store", losses)), name("n"))
        if not self.op.reduces:
            return apply(str(self.reduction), apply("store", losses))
        if is_pytorch and self.variant.is_twin:
            return apply("div", apply("cascade", apply("store", losses)), name("stored_n"))
        total = apply("total", losses)
        return apply("div", apply("store", total) if is_pytorch else total, name("n"))

    @property
    def conventions(self) -> list[Node]:
        if self.is_formula:
            return [chains.written_out(self.accurate, lambda forms: forms.conventions)]
        return [self.node(form) for form in self.forms.conventions]

    @property
    def in_f32(self) -> list[Node]:
        root = self.formula.root
        if self.is_formula:
            return [root, chains.written_out(root, lambda forms: forms.in_f32)]
        return [root, *map(self.node, self.forms.in_f32)]

    @property
    def on_gpu(self) -> Node | None:
        """As a GPU kernel computes it with an approximate tanh or log, if it can use either."""
        if self.is_formula:
            # An op is written out once for its own form, and again for the ops in that.
            root = self.formula.root
            for _ in range(2):
                root = chains.written_out(root, lambda forms: forms.on_gpu or (forms.usual,))
        else:
            root = self.node((self.forms.usual, *self.forms.on_gpu)[-1])
        return root if any(node.function in ("tanh", "log") for node in walk(root)) else None

    @property
    def narrow(self) -> list[NarrowForm]:
        if self.is_formula or (self.scalars and self.op.family is Family.ARITHMETIC):
            literals = {name(scalar): literal(value) for scalar, value in self.scalars.items()}
            root = substitute(self.formula.root, literals)
            return [
                NarrowForm(chains.written_out(root, choose), system, True)
                for system, choose in chains.OWN_FORMS.items()
            ]
        return [
            NarrowForm(self.node(form), system, "store(" not in form)
            for form, system in self.forms.narrow_by_system.items()
        ]


def _unweighted(node: Node) -> Node:
    """Drops the weight from a form that has it, which is always in a product's second factor."""
    is_weighted = node.function == "mul" and name(WEIGHT.name) in walk(node.args[1])
    return node.args[0] if is_weighted else node


def _those_that(names: Iterable[str]) -> str:
    return f"That is for {joined(list(names))}."


def _choose_forms(op: Op, variant: Variant) -> Forms:
    if POS_WEIGHT.keyword in variant.keywords and op.with_pos_weight:
        return op.with_pos_weight[variant.backward]
    if not variant.backward:
        return op.forward
    if op.backward is None:
        raise InputError(f"{op.name} has no gradient here. Drop `backward`.")
    if not variant.from_output:
        return op.backward
    if op.from_output is None:
        others = _those_that(other.name for other in catalogue.OPS.values() if other.from_output)
        raise InputError(f"{op.name} has no gradient from its output. {others}")
    return op.from_output


def _choose_inputs(op: Op, variant: Variant, count: int) -> tuple[Input, ...]:
    inputs = (STORED_RESULT,) if variant.backward and variant.from_output else op.inputs
    if count != len(inputs):
        names = ", ".join(i.name for i in inputs)
        keywords = [f"`{i.keyword}`" for i in op.optional_inputs]
        advice = " Several values of one input go in one list: 1,2,3"
        if keywords and len(inputs) < count <= len(inputs) + len(keywords):
            advice = f" Name the others: {joined(keywords)}."
        takes = f"{op.name} takes {counted(len(inputs), 'input')} ({names}), but got {count}."
        raise InputError(takes + (advice if count > len(inputs) else ""))
    optional = [i for i in op.optional_inputs if i.keyword in variant.keywords]
    for keyword in variant.keywords - {i.keyword for i in (GRADIENT, *optional)}:
        others = (
            o.name
            for o in catalogue.OPS.values()
            for i in o.optional_inputs
            if i.keyword == keyword
        )
        raise InputError(f"{op.name} takes no `{keyword}`. {_those_that(others)}")
    return (*inputs, *[GRADIENT] * variant.backward, *optional)


def _settle_parameters(op: Op, variant: Variant) -> dict[str, float]:
    for given, value in variant.parameters.items():
        if given not in op.parameters:
            takes = joined([f"`{known}`" for known in op.parameters]) or "no parameter"
            raise InputError(f"{op.name} has no `{given}`: it takes {takes}.")
        if math.isnan(value):
            raise InputError(f"`{given}` must be a number, not NaN.")
    values, rule = {**op.parameters, **variant.parameters}, op.requirement
    if rule and (variant.from_output or not rule.only_from_output) and not rule.holds(values):
        raise InputError(f"{op.name} {rule.complaint.format(**values)}")
    return values


def call_of_op(op_name: str, input_count: int, fmt: Format, variant: Variant) -> Call:
    op = catalogue.lookup(op_name, input_count)
    op = op.twin if variant.is_twin and op.twin else op
    if not variant.backward and (variant.from_output or GRADIENT.keyword in variant.keywords):
        option = "from_output" if variant.from_output else GRADIENT.keyword
        raise InputError(f"`{option}` belongs to a gradient. Add `backward=True`.")
    if catalogue.normal_name(op_name).endswith(catalogue.FROM_OUTPUT_SUFFIX):
        variant = replace(variant, from_output=True)
    if fmt in INTEGER_FORMATS and (variant.backward or not op.takes_integers):
        others = joined([other.name for other in catalogue.OPS.values() if other.takes_integers])
        raise InputError(f"{fmt.name} works only with the forward pass of {others}.")
    if variant.reduction and op.family is not Family.LOSS:
        raise InputError(f"`reduction` belongs to the losses, and {op.name} is not one.")
    forms, inputs = _choose_forms(op, variant), _choose_inputs(op, variant, input_count)
    is_reduced = op.family is Family.LOSS and not variant.backward and variant.reduction != "none"
    reduction = (variant.reduction or "mean") if is_reduced else None
    return Call(op, variant, forms, inputs, _settle_parameters(op, variant), reduction)


def call_of_formula(text: str, names: Iterable[str]) -> Call:
    """A formula is an op without a name. Its inputs are those of `names` that it uses."""
    known = list(names)
    parsed = parse(text, frozenset(known))
    inputs = tuple(Input(given) for given in known if given in parsed.names)
    reduces = Extent.LAST_AXIS if chains.has_rows(parsed.root) else None
    op = Op(text, Family.FORMULA, "", Forms(text), inputs=inputs, reduces=reduces, system=None)
    return Call(op, Variant(), op.forward, inputs, {})
