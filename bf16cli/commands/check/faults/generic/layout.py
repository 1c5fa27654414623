"""The fault of storing the right values in the wrong order, or as the bits of another format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, compress, permutations

import numpy as np

from bf16cli.commands.check.faults import thresholds
from bf16cli.commands.check.faults.model import Observation
from bf16cli.commands.check.faults.prediction import (
    Prediction,
    error_to_explain,
    nearly_equal,
    predict_values,
)
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import FLOAT_FORMATS, FloatFormat
from bf16cli.formats.encoding import from_bits, same_values, to_bits
from bf16cli.reference.base import ReferenceSample
from bf16cli.stats.sums import how_many
from bf16cli.text import counted

# Maps an element's flat index to the index at which a faulty kernel stores its value.
_Move = Callable[[Array], Array]
_Shape = tuple[int, ...]

# Each move is screened on about this many errors, before it is tried on the whole sample.
_SCREENED = 32
_SHIFTS = (*range(1, 17), 32, 64, 128, 256)
# Only the last few axes are swapped.
_MAX_AXES = 5


def _transposed(source: _Shape, target: _Shape, axes: list[int], flat: Array) -> Array:
    index = np.unravel_index(flat, source)
    return np.asarray(np.ravel_multi_index([index[axis] for axis in axes], target))


def _transposes(shape: _Shape) -> Iterator[tuple[str, _Move]]:
    long_axes = [axis for axis, size in enumerate(shape) if size > 1][-_MAX_AXES:]
    for first, second in combinations(long_axes, 2):
        axes = list(range(len(shape)))
        axes[first], axes[second] = second, first
        swapped = tuple(shape[axis] for axis in axes)
        text = f"transposed (axes {first} and {second})" if len(long_axes) > 2 else "transposed"
        for source, target in dict.fromkeys([(shape, swapped), (swapped, shape)]):
            yield text, partial(_transposed, source, target, axes)


def _moves(shape: _Shape) -> Iterator[tuple[str, _Move]]:
    """The ways in which kernels misplace their results, each with its description."""
    count, width, has_rows = math.prod(shape), shape[-1], len(shape) > 1

    def in_rows(move: _Move) -> _Move:
        return lambda flat: flat - flat % width + move(flat % width) % width

    yield from _transposes(shape)
    yield "with the two of each pair swapped", partial(np.bitwise_xor, 1)
    for size in (2, 4, 8, 16):
        yield f"with groups of {size} swapped in pairs", partial(np.bitwise_xor, size)
    yield "reversed", partial(np.subtract, count - 1)
    if has_rows:
        yield "with each row reversed", in_rows(partial(np.subtract, width - 1))
        yield "with the halves of each row swapped", in_rows(partial(np.add, width // 2))
    distances = {n: counted(n, "element") for n in _SHIFTS} | {width: "one row"}
    for distance in (distance for distance in distances if distance < count):
        for sign, way in ((1, "late"), (-1, "early")):
            shift, text = partial(np.add, sign * distance), f"{distances[distance]} {way}"
            yield f"shifted: {text}", shift
            if has_rows and distance < width:
                yield f"shifted in each row: {text}", in_rows(shift)


def _as_layout(prediction: Prediction, text: str, advice: str) -> Prediction:
    message = f"These are the right values, {text}. {advice}"
    return replace(prediction, message=message, where=f"the expected output, {text}")


def _moved(observed: Observation[ReferenceSample], far: Array) -> Iterator[Prediction]:
    """Looks for the expected values at other indexes. `far` indexes the large errors."""
    sample, order = observed.sample, observed.sample.reference.order
    flat = order.flat(sample.reference_sample.positions)
    few, error = far[:: 1 + far.size // _SCREENED], error_to_explain(sample)
    moves = list(_moves(order.shape))
    # One read serves all moves, since each read of a file costs as much as many elements do.
    screened = sample.output.take(np.concatenate([m(flat[few]) for _, m in moves]) % order.count)
    is_near = nearly_equal(screened.reshape(len(moves), -1), sample.exact[few], error[few])
    for text, move in compress(moves, is_near.mean(axis=1) >= thresholds.MIN_SCREENED_SHARE):
        found = sample.output.take(move(flat) % order.count).astype(np.float32)
        matches = same_values(found, sample.expected)
        is_repaired = sample.far & ~sample.is_far(found)
        fits = matches | is_repaired | nearly_equal(found, sample.exact, error)
        prediction = Prediction("", matches, fits, affected=~same_values(found, sample.got))
        yield _as_layout(prediction, text, "Check the strides and offsets of loads and stores.")


def _misreading_effect(written: FloatFormat, read: FloatFormat) -> str:
    """Only a format and its fnuz twin have the same fields. The twin's bias is larger by one."""
    if written.fraction_bits != read.fraction_bits:
        return "the exponent and the fraction are split at the wrong bit"
    if read.has_negative_zero:
        return "values double, the largest are NaN or inf, and 0x80 is -0 instead of NaN"
    return "values halve, and 0x80 is NaN instead of -0"


def _misread(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """Tries the other byte order, and each pair of formats that have the same width."""
    sample, fmt = observed.sample, observed.sample.fmt
    if fmt.width in (16, 32):
        swapped = from_bits(to_bits(sample.expected, fmt).byteswap(), fmt)
        prediction = predict_values(sample, swapped, "")
        yield _as_layout(prediction, "with their bytes swapped", "Check the byte order.")
    in_use = {fmt, *(tensor.narrow_format for tensor in sample.reference.tensors)}
    advice = "Use one format on both sides, or convert the values."
    for written, read in permutations((f for f in FLOAT_FORMATS if f.nan_bits), 2):
        if written.width == read.width <= 16 and {written, read} & in_use:
            values = from_bits(to_bits(round_array(sample.exact, written), written), read)
            message = (
                f"Bits of {written.name} were read as {read.name}, so"
                f" {_misreading_effect(written, read)}. {advice}"
            )
            where = f"the same bits, read as {read.name} instead of {written.name}"
            yield replace(predict_values(sample, values, message), where=where)


def layout(observed: Observation[ReferenceSample]) -> Iterator[Prediction]:
    """The values are right, but they are in other places, or their bits are misread."""
    errors = observed.to_explain & observed.sample.is_distinct
    far = np.flatnonzero(errors & observed.sample.far)
    if far.size <= thresholds.MIN_FAR_SHARE * how_many(errors):
        return
    if far.size > 1:
        yield from _moved(observed, far)
    # Zero has the same bits in every format, so zeros are no evidence of misread bits.
    if observed.sample.got[far].any():
        yield from _misread(observed)
