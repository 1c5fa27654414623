"""Faults in which elements a reduction covers: padding that counts, or the wrong axis."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.formula.replay import FormulaObservation, replay, replay_closely
from bf16cli.commands.check.faults.prediction import Prediction, predict_values
from bf16cli.formats.arrays import Array
from bf16cli.ops.expression import Node, apply, literal, name, substitute, walk
from bf16cli.reference.formula.bound_call import BoundCall, bind_tensors
from bf16cli.tensors.tensor import CHUNK

# At most this many inputs are read to replay the op along another axis.
_MAX_REPLAYED_INPUTS = 8 * CHUNK


def zero_padding(observed: FormulaObservation) -> Iterator[Prediction]:
    """Each row is padded with zeros to a whole number of blocks, and the padding is not masked."""
    bound_call = observed.reference_sample.bound_call
    if not bound_call.rows or not observed.exceeds_bound:
        return
    length, fused = bound_call.rows.length, bound_call.fused
    inputs = [name(operand.name) for operand in bound_call.call.inputs]
    blocks = [2**power for power in range(2, (length - 1).bit_length() + 1)]
    for lanes in sorted({-length % block for block in blocks} - {0}):
        padded = f"Each row of {length:,} is padded to {length + lanes:,} with zeros"
        message = f"{padded}, which count in its sums. Mask those lanes, with -inf before an exp."
        with_lanes = _padded(fused.root, inputs, lanes)
        yield replay(observed, replace(fused, root=with_lanes), message)
        if name("n") in walk(fused.root):
            message = f"{padded}, which count in its mean. Divide by the row's own length."
            with_count = substitute(with_lanes, {name("n"): literal(length + lanes)})
            yield replay_closely(observed, replace(fused, root=with_count), message)


def _padded(root: Node, inputs: list[Node], lanes: int) -> Node:
    """The formula for a row that has this many more lanes, in which every input is 0."""
    padded: dict[Node, Node] = {}
    for node in (node for node in walk(root) if node.function in ("sum", "amax")):
        of_row = apply(node.function, substitute(node.args[0], padded))
        of_lane = substitute(node.args[0], padded | dict.fromkeys(inputs, literal(0)))
        if node.function == "sum":
            padded[node] = apply("add", of_row, apply("mul", literal(lanes), of_lane))
        else:
            padded[node] = apply("max", of_row, of_lane)
    return substitute(root, padded)


def wrong_axis(observed: FormulaObservation) -> Iterator[Prediction]:
    """The kernel reduces along another axis, which gives as many results."""
    sample, bound_call = observed.sample, observed.reference_sample.bound_call
    rows = bound_call.rows
    if not rows or bound_call.call.ends_reduced or not observed.fails_by_distance:
        return
    as_given = {
        operand: rows.input_order.undone(tensor) if tensor.count > 1 else tensor
        for operand, tensor in rows.tensors.items()
    }
    flat = rows.order.flat(sample.reference_sample.positions)
    for axis in (axis for axis in rows.axes[:-1] if rows.shape[axis] > 1):
        other = bind_tensors(bound_call.call, as_given, replace(bound_call.method, axis=axis))
        if other.loop.result_count != rows.result_count:
            continue
        values = sample.got.copy()
        is_replayed, results = _some_results(other, flat)
        values[is_replayed] = results
        message = (
            f"It works along axis {axis}, not {rows.axes[-1]}. Check the axis and the strides."
        )
        prediction = predict_values(sample, values, message)
        # The elements that were not replayed match by construction, so the others are tested here.
        if prediction.fits[is_replayed].mean() > thresholds.MIN_EXPLAINED:
            yield prediction


def _some_results(other: BoundCall, flat: Array) -> tuple[Array, Array]:
    """A mask of the flat indexes that can be afforded, and the call's results there.

    Along another axis each sampled element may lie in a row of its own, which must be read whole.
    """
    assert other.rows
    positions = other.loop.order.position(flat)
    row_of = other.rows.rows_of(positions)
    affordable = np.unique(row_of)[: max(1, _MAX_REPLAYED_INPUTS // other.rows.length)]
    is_replayed = np.isin(row_of, affordable)
    inputs = other.loop.gather(positions[is_replayed])
    return is_replayed, other.loop.plan([other.fused], is_sampled=True).on(inputs)[0]
