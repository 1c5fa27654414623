"""Finds the scales that moved from one layer's rows to the next layer's columns."""

import re

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.quantised import layer_names as names
from bf16cli.commands.compare.quantised.layers import Layer, RowSample, fitted_factors
from bf16cli.commands.compare.quantised.moves import Assumed, Moves
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import CHUNK, spans

# From the heads of toy models to twice those of Gemma, which has the largest in common use.
_HEAD_SIZES = range(4, 513)


def _by_head(factors: Array, inputs: int, heads: int | None) -> dict[int, Array]:
    """The factors of the next layer's inputs, for each size that a head may have.

    With grouped heads, each head of V serves several.
    """
    repeats, rest = divmod(inputs, factors.size)
    sizes = [factors.size] if repeats == 1 else [inputs // heads] if heads else _HEAD_SIZES
    return {
        size: factors.reshape(-1, 1, size).repeat(repeats, axis=1).ravel()
        for size in sizes
        if size and not rest and factors.size % size == 0
    }


def _feeding_rows(layer: Layer, reader: Layer) -> int:
    """How many of the layer's rows feed the reader. Of a fused layer, only the last part does."""
    if "qkv" in layer.role:
        return (layer.rows - reader.inputs) // 2
    return reader.inputs if layer.role.startswith("gate_up") else layer.rows


def _uncertainty(error: float, inputs: int) -> float:
    """That of a factor which is fitted to a row with this relative error.

    For n normal weights its standard deviation is error * sqrt(3 / n), and the cast biases it by
    the order of the squared error.
    """
    by_chance = thresholds.CHANCE_DEVIATIONS * error * float(np.sqrt(3 / inputs))
    return thresholds.FACTOR_UNCERTAINTY + by_chance + thresholds.SHRINKAGE_FACTOR * error**2


def _row_factors(moves: Moves, layer: Layer) -> tuple[Array, float]:
    """The factor of each row, and the relative error that is usually left beside it."""
    columns, factors, errors = moves.columns.get(layer.got.name, 1), [], []
    for first, last in spans(0, layer.rows, max(CHUNK // layer.inputs, 1)):
        got, original = layer.read(first, last)
        factors.append(fitted_factors(got, original * columns, 1))
        left = got - original * columns * factors[-1][:, None]
        errors.append(np.square(left).sum(1) / np.square(got).sum(1).clip(1e-300))
    return np.concatenate(factors), float(np.sqrt(np.median(np.concatenate(errors))))


def _offset_rows(moves: Moves, layer: Layer, reader: Layer, is_activated: bool) -> None:
    """Fits factors to the layer's rows, and keeps them if they fit the reader's columns too."""
    # Of the usual activations, only ReLU lets a factor through.
    if is_activated and moves.model.activation not in (None, "relu"):
        return
    count = _feeding_rows(layer, reader)
    if not 0 < count <= layer.rows or reader.got.name in moves.columns:
        return
    found, error = _row_factors(moves, layer)
    sample, moved = RowSample(reader), found[-count:]
    by_head_size = _by_head(1 / moved, reader.inputs, moves.model.heads)
    is_grouped = count != reader.inputs
    if not by_head_size or (is_grouped and not re.fullmatch(names.VALUE, layer.role)):
        return
    size = min(by_head_size, key=lambda size: sample.misfit(by_head_size[size]))
    columns = by_head_size[size]
    got, original = sample.rows
    # A cast shrinks both layers a little. Each is left with its half of that.
    shrinkage = float(np.sqrt(np.median(fitted_factors(got, original * columns, 0))))
    columns *= shrinkage
    # The factors must bring both layers nearer, or else one of them has changed by itself.
    left, before = (np.square(got - original * factors).sum() for factors in (columns, 1))
    helps_layer = np.square(moved - moved / shrinkage).sum() < np.square(moved - 1).sum()
    if not (left < thresholds.MAX_ERROR_LEFT_BY_FACTORS * before and helps_layer):
        return
    rows = np.concatenate([np.ones(layer.rows - count), moved / shrinkage])
    uncertainty = _uncertainty(error, layer.inputs)
    moves.rows[layer.got.name], moves.columns[reader.got.name] = rows, columns
    moves.uncertainty[layer.got.name] = moves.uncertainty[reader.got.name] = uncertainty
    moves.scale_bias(layer, rows, uncertainty)
    if is_activated and not moves.model.activation:
        moves.assume(layer, Assumed.RELU)
    if is_grouped and not moves.model.heads:
        moves.assume(layer, Assumed.HEAD_SIZE, size)


def find_moves_between_layers(moves: Moves) -> None:
    with_inner_norm = {x.parent for x in moves.norms if names.INNER_NORM.fullmatch(x.role)}
    by_module = {layer.module: layer for layer in moves.matrices if len(layer.got.shape) == 2}
    for layer in by_module.values():
        if layer.parent in with_inner_norm:
            continue
        for roles, fed in names.FEEDS.items():
            reader = next(filter(None, (by_module.get(layer.parent + r) for r in fed)), None)
            if reader and re.fullmatch(roles, layer.role):
                has_gate = any(layer.parent + gate in by_module for gate in names.GATES)
                is_linear = roles == names.VALUE or (has_gate and layer.role != "fc1")
                _offset_rows(moves, layer, reader, is_activated=not is_linear)
