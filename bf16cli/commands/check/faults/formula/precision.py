"""Faults of too little precision inside the kernel: narrow sums, and rounded intermediates."""

from collections.abc import Iterator
from dataclasses import replace

from bf16cli.commands.check.faults.formula.replay import FormulaObservation, replay
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.ops.expression import Node, apply, name, substitute, walk
from bf16cli.ops.op import Compute
from bf16cli.reference.accumulator_formats import SHORT_FORMATS
from bf16cli.reference.formula.bound_call import BoundCall

# The short formats have no dtype, so they are summed in a slow loop, and only in rows this long.
_MAX_SHORT_SUM = 4096


def bf16_accumulator(observed: FormulaObservation) -> Iterator[Prediction]:
    return _summed_in(BF16, observed)


def f16_accumulator(observed: FormulaObservation) -> Iterator[Prediction]:
    return _summed_in(F16, observed)


def short_accumulator(observed: FormulaObservation) -> Iterator[Prediction]:
    """Sums are kept in the output's own format of under 16 bits, or in a short format."""
    bound_call = observed.reference_sample.bound_call
    if bound_call.fmt.width < 16:
        yield from _summed_in(bound_call.fmt, observed)
    if bound_call.rows and bound_call.rows.length <= _MAX_SHORT_SUM and observed.exceeds_bound:
        for fmt in SHORT_FORMATS:
            bits = fmt.fraction_bits + 1
            message = f"Every partial sum is rounded to {bits} bits. Accumulate in f32."
            yield replay(observed, bound_call.fused.under(accumulator=fmt), message)


def _summed_in(fmt: Format, observed: FormulaObservation) -> Iterator[Prediction]:
    bound_call = observed.reference_sample.bound_call
    if bound_call.rows and observed.exceeds_bound:
        for method, description in bound_call.methods_with_accumulator(fmt):
            evaluation = bound_call.evaluation(method.compute)
            evaluation = evaluation.under(accumulator=fmt, scan_block=method.scan_block)
            yield replay(observed, evaluation, f"{description} Accumulate in f32.")


def stepwise(observed: FormulaObservation) -> Iterator[Prediction]:
    """Each operation is rounded, to the format of its inputs or to that of the output."""
    if observed.exceeds_bound:
        yield from _rounded_to_input_format(observed)
        yield from _rounded_to_output_format(observed)


def _rounded_to_output_format(observed: FormulaObservation) -> Iterator[Prediction]:
    run, bound_call = observed.reference_sample.run, observed.reference_sample.bound_call
    message = (
        f"Intermediate results are rounded to {bound_call.fmt.name}. Compute in f32 and round once."
    )
    for form in (bound_call.call.forms.usual, *bound_call.call.forms.textbook):
        evaluation = bound_call.written_as(form)
        rounded_once = run(evaluation)
        # The formula's constants may be rounded too: all, all but the factors, or none.
        for constants in ({}, {"wide_factors": True}, {"wide_literals": True}):
            values = run(evaluation.under(compute=Compute.STEPWISE, **constants))
            yield predict_values(observed.sample, values, message, rounded_once)


def _rounded_to_input_format(observed: FormulaObservation) -> Iterator[Prediction]:
    """Eager code rounds an operation to the format of its operands, whatever the output's is."""
    bound_call = observed.reference_sample.bound_call
    fused = bound_call.fused
    for fmt in (fmt for fmt in (BF16, F16) if fmt is not bound_call.fmt):
        message = (
            f"Operations on the {fmt.name} inputs are rounded to {fmt.name}, as in eager code,"
            f" though the output is {bound_call.fmt.name}. Widen those inputs first. If it is"
            f" meant, check a formula with {fmt.name}(...) around those operations."
        )
        for operations in filter(None, _narrow_operations(bound_call, fmt)):
            root = _with_casts(fused.root, operations, fmt)
            yield replay(observed, replace(fused, root=root), message)


def _narrow_operations(bound_call: BoundCall, fmt: Format) -> tuple[set[Node], set[Node]]:
    """The operations that read only tensors of this format: the last of each chain, and all."""
    root = bound_call.fused.root
    tensors = {name(key): t for key, t in bound_call.loop.tensors.items() if t.count > 1}
    narrow = {node for node, tensor in tensors.items() if tensor.element.fmt is fmt}
    wide = set(tensors) - narrow
    for node in walk(root):
        if wide.intersection(node.args):
            wide.add(node)
        elif narrow.intersection(node.args):
            narrow.add(node)
    operations = {node for node in narrow if not node.is_leaf}
    last = {root, *(arg for node in wide for arg in node.args)} & operations
    return last, operations


def _with_casts(root: Node, operations: set[Node], fmt: Format) -> Node:
    cast: dict[Node, Node] = {}
    for node in (node for node in walk(root) if node in operations):
        cast[node] = apply(fmt.name, substitute(node, cast))
    return substitute(root, cast)
