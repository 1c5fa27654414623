"""Mistakes of place: the right values in the wrong order, or a part that is wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, permutations

import numpy as np

from bf16cli.analysis.judging.check import OpExcerpt
from bf16cli.analysis.judging.standard import Excerpt, Grade
from bf16cli.analysis.judging.suspects.prediction import (
    Case,
    Prediction,
    error_of,
    marking,
    nearly_equal,
    predicting,
)
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import FLOAT_FORMATS
from bf16cli.formats.encoding import from_bits, same_values, to_bits
from bf16cli.measures.sums import how_many
from bf16cli.ops.expression import apply, literal, name
from bf16cli.text import counted

# From a flat index to the one at which its value is found instead.
_Move = Callable[[Array], Array]

# This many elements tell whether a move is worth trying on all.
_TRIED_FIRST = 32
_SHIFTS = (*range(1, 17), 32, 64, 128, 256)


def _transposes(shape: tuple[int, ...]) -> Iterator[tuple[str, _Move]]:
    long_axes = [axis for axis, size in enumerate(shape) if size > 1][-5:]
    for first, second in combinations(long_axes, 2):
        axes = list(range(len(shape)))
        axes[first], axes[second] = second, first
        swapped = tuple(shape[axis] for axis in axes)
        text = "transposed" + f" (axes {first} and {second})" * (len(long_axes) > 2)
        for source, target in dict.fromkeys([(shape, swapped), (swapped, shape)]):

            def move(
                flat: Array,
                source: tuple[int, ...] = source,
                target: tuple[int, ...] = target,
                axes: list[int] = axes,
            ) -> Array:
                index = np.unravel_index(flat, source)
                return np.asarray(np.ravel_multi_index([index[axis] for axis in axes], target))

            yield text, move


def _moves(shape: tuple[int, ...]) -> Iterator[tuple[str, _Move]]:
    count, width = int(np.prod(shape)), shape[-1]

    def in_rows(move: _Move) -> _Move:
        return lambda flat: flat - flat % width + move(flat % width) % width

    yield from _transposes(shape)
    for size in (1, 2, 4, 8, 16):
        groups = f"of groups of {size} " * (size > 1)
        yield f"with the two {groups}of each pair swapped", partial(np.bitwise_xor, size)
    yield "reversed", partial(np.subtract, count - 1)
    if len(shape) > 1:
        yield "with each row reversed", in_rows(partial(np.subtract, width - 1))
        yield "with the halves of each row swapped", in_rows(partial(np.add, width // 2))
    shifts = {n: counted(n, "element") for n in _SHIFTS if n < count}
    for distance, text in (shifts | ({width: "one row"} if width < count else {})).items():
        for sign, way in ((1, "late"), (-1, "early")):
            yield f"shifted: {text} {way}", partial(np.add, sign * distance)
            if len(shape) > 1 and distance < width:
                yield (
                    f"shifted in each row: {text} {way}",
                    in_rows(partial(np.add, sign * distance)),
                )


def _as_layout(prediction: Prediction, text: str, advice: str) -> Prediction:
    message = f"These are the right values, {text}. {advice}"
    return replace(prediction, message=message, where=f"the expected output, {text}")


def _moved(case: Case[Excerpt], gross: Array) -> Iterator[Prediction]:
    sample, order = case.sample, case.sample.standard.order
    flat = order.flat(sample.excerpt.positions)
    few, error = gross[:: 1 + gross.size // _TRIED_FIRST], error_of(sample)
    for text, move in _moves(order.shape):
        found = sample.output.take(move(flat[few]) % order.count)
        if nearly_equal(found, sample.exact[few], error[few]).mean() >= 0.5:
            found = sample.output.take(move(flat) % order.count).astype(np.float32)
            exact = same_values(found, sample.expected)
            fits = (
                exact
                | nearly_equal(found, sample.exact, error)
                | (sample.far & ~sample.is_far(found))
            )
            prediction = Prediction("", exact, fits, ~same_values(found, sample.got))
            yield _as_layout(prediction, text, "Check the strides and offsets of loads and stores.")


def _reread(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, fmt = case.sample, case.sample.fmt
    if fmt.width in (16, 32):
        swapped = from_bits(to_bits(sample.expected, fmt).byteswap(), fmt)
        prediction = predicting(sample, swapped, "")
        yield _as_layout(prediction, "with their bytes swapped", "Check the byte order.")
    in_use = {fmt, *(tensor.narrow_format for tensor in sample.standard.tensors)}
    for written, read in permutations((f for f in FLOAT_FORMATS if f.nan_bits), 2):
        if written.width == read.width <= 16 and {written, read} & in_use:
            values = from_bits(to_bits(round_array(sample.exact, written), written), read)
            prediction = predicting(sample, values, "")
            text = f"as bits of {written.name} that were read as {read.name}"
            yield _as_layout(
                prediction, text, "Use one format on both sides, or convert the values."
            )


def layout(case: Case[Excerpt]) -> Iterator[Prediction]:
    gross = np.flatnonzero(case.blamed & case.sample.far & case.sample.is_witness)
    # On smooth data, a shift could pass for an error of one step.
    if 2 * gross.size > how_many(case.blamed & case.sample.is_witness):
        yield from _moved(case, gross) if gross.size > 1 else ()
        yield from _reread(case)


def special_values(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, excerpt = case.sample, case.sample.excerpt
    special = ~np.isfinite(sample.exact)
    if isinstance(excerpt, OpExcerpt):
        exact, rows = excerpt.problem.exact, excerpt.problem.rows
        for operand in excerpt.problem.call.inputs:
            is_special = apply("eq", apply("isfinite", name(operand.name)), literal(0))
            if not rows or not rows.gives_one_per_row:
                special |= excerpt.run(replace(exact, root=is_special)) > 0
            # In a reduction, one such input can turn the whole row into NaN.
            if rows:
                in_row = excerpt.run(replace(exact, root=apply("amax", is_special))) > 0
                special |= in_row & np.isnan(sample.got)
    message = (
        "It is wrong only where an input or the result is NaN, infinite or masked. Look for inf -"
        " inf or 0*inf, and for a min, max or comparison that drops a NaN."
    )
    yield marking(special, message)


def region(case: Case[Excerpt]) -> Iterator[Prediction]:
    sample, structure = case.sample, case.structure
    if structure is None:
        return
    # On sorted inputs, a range of indexes is a range of values, unless it was never written.
    excerpt = sample.excerpt
    values = excerpt.first_input if isinstance(excerpt, OpExcerpt) else excerpt.exact
    rises = np.sign(np.diff(values[case.blamed]))
    is_sorted = rises.size > 8 and abs(np.nansum(rises)) > 0.9 * rises.size
    if not is_sorted or structure.text.startswith(("the last", "every", "lane")):
        inside = structure.holds(sample.standard.order.flat(sample.excerpt.positions))
        message = "The rest is right, so check the bounds, masks and offsets of that part."
        # It is no region if as many errors of the same size lie outside it.
        errors = np.nan_to_num(np.abs(sample.got - sample.exact), nan=np.inf)
        is_alike = errors >= np.median(errors[case.blamed])
        is_apart = how_many(is_alike & ~inside & (sample.grades > Grade.FLUSHED)) < how_many(
            case.blamed
        )
        # Nor is it one if the rest is only right because it is zero, as ignored rows are.
        if is_apart and (~inside & (sample.expected != 0)).any():
            yield marking(inside, message)
