"""Finds the scales that moved from a norm to the columns of the layers that read it."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.quantised import layer_names as names
from bf16cli.commands.compare.quantised.architecture import Architecture
from bf16cli.commands.compare.quantised.layers import Layer, RowSample
from bf16cli.commands.compare.quantised.moves import Assumed, Moves
from bf16cli.formats.arrays import Array

# All that read a norm must offset it, so this many of a mixture's experts decide for all.
_SAMPLED_READERS = 4


def _divisors(norm: Layer, offset: int) -> Array:
    """What the norm was divided by, if it multiplies by its weight plus this offset."""
    got, original = (part[0] for part in norm.read(0, 1))
    factors = (original + offset) / (got + offset)
    is_zero = (original == -offset) & (got == -offset)
    return np.where(is_zero, np.nan, np.where((factors > 0) & (factors < np.inf), factors, 1))


def _norms_of_inputs(norms: Sequence[Layer], model: Architecture) -> list[Layer]:
    """The norms whose output may go only to layers, which can then offset a change in them."""
    roles = {norm.role for norm in norms}
    # OLMo 2 has Llama's name for a norm that acts on attention's output. Gemma 2 has it too.
    follows_attention = {"pre_feedforward_layernorm", "post_feedforward_layernorm"} & roles
    return [
        norm
        for norm in norms
        if not (model.is_post_norm or names.OUTPUT_NORM.search(norm.module))
        and not (follows_attention and norm.role == "post_attention_layernorm")
    ]


def _is_key_or_value_of_another_model(layer: Layer) -> bool:
    is_cross = names.CROSS_ATTENTION.search(layer.module)
    return bool(is_cross and names.KEY_OR_VALUE.fullmatch(layer.role))


def _groups(
    matrices: Sequence[Layer], norms: Sequence[Layer]
) -> Iterator[tuple[list[Layer], Layer | None]]:
    """The layers that share an input, with the norm that makes it, if their names tell that."""
    rest, by_role = list(matrices), {norm.role: norm for norm in norms}
    for roles, norm_names in names.NORMS_OF_READERS.items():
        own = (layer for layer in rest if not names.CROSS_ATTENTION.search(layer.module))
        if group := [layer for layer in own if re.fullmatch(roles, layer.role)]:
            rest = [layer for layer in rest if layer not in group]
            yield group, next(filter(None, map(by_role.get, norm_names)), None)
    yield from (([layer], None) for layer in rest if not _is_key_or_value_of_another_model(layer))


class _Source(NamedTuple):
    """A norm from which some layers' factors may have come."""

    norm: Layer
    # What the norm adds to its weight before it multiplies.
    offset: int
    factors: Array


def _best_source(
    group: Sequence[Layer], norms: Sequence[Layer], offsets: Sequence[int]
) -> _Source | None:
    """None if the layers fit their originals better with no factors."""
    sources = [
        _Source(norm, offset, _divisors(norm, offset))
        for norm in norms
        if all(norm.inputs == layer.inputs for layer in group)
        for offset in offsets
    ]
    if not sources:
        return None
    samples = list(map(RowSample, group[:_SAMPLED_READERS]))
    misfits = [sum(x.misfit(x.completed(source.factors)) for x in samples) for source in sources]
    helps = min(misfits) < sum(sample.misfit(1.0) for sample in samples)
    return sources[int(np.argmin(misfits))] if helps else None


def _move_from_norm(moves: Moves, norm: Layer, factors: Array, readers: Sequence[Layer]) -> None:
    # The norm is taken as it is only where the factors account for its change.
    got, original = (part[0] for part in norm.read(0, 1))
    has_gaps, is_unexplained = np.isnan(factors).any(), (factors == 1) & (got != original)
    if is_unexplained.any() or any(layer.inputs != norm.inputs for layer in readers):
        return
    moves.new_norms.add(norm.got.name)
    for layer in readers:
        own = RowSample(layer).completed(factors) if has_gaps else factors
        moves.columns[layer.got.name] = own
        moves.uncertainty[layer.got.name] = thresholds.FACTOR_UNCERTAINTY
    moves.scale_bias(norm, 1 / np.nan_to_num(factors, nan=1), thresholds.FACTOR_UNCERTAINTY)


def find_moves_from_norms(moves: Moves) -> None:
    norms, known = _norms_of_inputs(moves.norms, moves.model), moves.model.norm_offset
    changed = [x for x in norms if not np.allclose(*x.read(0, 1), thresholds.MIN_NORM_CHANGE, 0)]
    groups = list(_groups(moves.matrices, norms))
    # A norm whose readers are known by name offsets no other layer.
    free = [norm for norm in changed if all(norm is not named for _, named in groups)]
    for group, named in groups:
        candidates = [norm for norm in changed if norm is named] if named else free
        if not (source := _best_source(group, candidates, (0, 1) if known is None else (known,))):
            continue
        readers = [layer for layers, norm in groups if norm is source.norm for layer in layers]
        _move_from_norm(moves, source.norm, source.factors, readers or group)
        if source.norm.got.name in moves.new_norms and (known is None or not named):
            kind = Assumed.NORM_BY_ONE_PLUS_WEIGHT if source.offset else Assumed.NORM_BY_WEIGHT
            moves.assume(source.norm, kind)
