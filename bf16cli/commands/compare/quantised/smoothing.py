"""Finds the scales that AWQ or SmoothQuant moved between a layer and the one before it.

Smoothing multiplies a layer's columns by some factors. It divides the source of the layer's inputs,
a norm or the rows of another layer, by the same factors, so that the model computes what it did.

Here one set of factors is applied to the originals of both, so any change that does not offset is
left as an error. If the names or the config tell how two layers meet, only that is tried.
Otherwise the best fit is taken, and is reported as an assumption.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.commands.compare.pairing import Pair
from bf16cli.commands.compare.quantised import layer_names as names
from bf16cli.commands.compare.quantised.architecture import Architecture
from bf16cli.commands.compare.quantised.layers import Layer, RowSample, fitted_factors
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import CHUNK, Tensor, computed_from, spans

# From the heads of toy models to twice those of Gemma, which has the largest in common use.
_HEAD_SIZES = range(4, 513)
# All that read a norm must offset it, so this many of a mixture's experts decide for all.
_SAMPLED_READERS = 4


class Assumed(Enum):
    NORM_BY_WEIGHT = auto()
    NORM_BY_ONE_PLUS_WEIGHT = auto()
    RELU = auto()
    HEAD_SIZE = auto()


@fast_dataclass
class Assumption:
    """What must be true of a module for the scales to offset, though nothing shows that it is."""

    what: Assumed
    module: str
    head_size: int | None = None


@fast_dataclass
class Smoothed:
    """A tensor that moved scales have changed."""

    # The original with the moved scales applied, which is what the tensor should be.
    expected: Tensor
    # How far the factors may be from those that were used, as a share of them.
    uncertainty: float
    # The tensor with the scales taken out, which can be compared with the original.
    restored: Tensor
    # The largest factor, divided by the least.
    span: float = 1.0
    assumptions: Sequence[Assumption] = ()


def _divisors(norm: Layer, offset: int) -> Array:
    """What the norm was divided by, if it multiplies by its weight plus this offset."""
    got, original = (part[0] for part in norm.read(0, 1))
    factors = (original + offset) / (got + offset)
    is_zero = (original == -offset) & (got == -offset)
    return np.where(is_zero, np.nan, np.where((factors > 0) & (factors < np.inf), factors, 1))


def _scaled(tensor: Tensor, rows: Array | None, columns: Array | None) -> Tensor:
    length = tensor.shape[-1]

    def values(start: int, stop: int) -> Array:
        first, last = start // length, -(-stop // length)
        part = tensor.values(first * length, last * length).reshape(-1, length)
        part = part if columns is None else part * columns
        part = part if rows is None else part * rows[first:last, None]
        return part.astype(np.float32).ravel()[start - first * length : stop - first * length]

    return computed_from(tensor, values)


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


class _ModelBlock:
    """The factors that were moved within one of a model's repeated blocks."""

    def __init__(self, layers: Sequence[Layer], model: Architecture) -> None:
        self.layers, self.model = {layer.got.name: layer for layer in layers}, model
        weights = [layer for layer in layers if not layer.got.name.endswith("bias")]
        vectors = [layer for layer in weights if len(layer.got.shape) == 1]
        self.norms = _norms_of_inputs(vectors, model)
        self.matrices = [
            x
            for x in weights
            if len(x.got.shape) > 1 and ("embed" not in x.role or x.role == "embed_out")
        ]
        # By the name of a tensor: the factors of its rows and columns, and their uncertainty.
        self.rows: dict[str, Array] = {}
        self.columns: dict[str, Array] = {}
        self.uncertainty: dict[str, float] = {}
        self.assumptions: dict[str, list[Assumption]] = {}
        # The norms whose change is explained by those factors.
        self.new_norms: set[str] = set()
        self._offset_norms()
        self._offset_layers(
            {norm.parent for norm in vectors if names.INNER_NORM.fullmatch(norm.role)}
        )

    def _offset_layers(self, with_inner_norm: set[str]) -> None:
        """Finds the scales that moved from one layer's rows to the next layer's columns."""
        by_module = {layer.module: layer for layer in self.matrices if len(layer.got.shape) == 2}
        for layer in by_module.values():
            if layer.parent in with_inner_norm:
                continue
            for roles, fed in names.FEEDS.items():
                reader = next(filter(None, (by_module.get(layer.parent + r) for r in fed)), None)
                if reader and re.fullmatch(roles, layer.role):
                    has_gate = any(layer.parent + gate in by_module for gate in names.GATES)
                    is_linear = roles == names.VALUE or (has_gate and layer.role != "fc1")
                    self._offset_rows(layer, reader, is_activated=not is_linear)

    def _assume(self, layer: Layer, what: Assumed, head_size: int | None = None) -> None:
        assumption = Assumption(what, layer.module, head_size)
        self.assumptions.setdefault(layer.got.name, []).append(assumption)

    def _groups(self) -> Iterator[tuple[list[Layer], Layer | None]]:
        """The layers that share an input, with the norm that makes it, if their names tell that."""
        rest, norms = self.matrices, {norm.role: norm for norm in self.norms}
        for roles, norm_names in names.NORMS_OF_READERS.items():
            group = [
                layer
                for layer in rest
                if re.fullmatch(roles, layer.role)
                and not names.CROSS_ATTENTION.search(layer.module)
            ]
            rest = [layer for layer in rest if layer not in group]
            if group:
                yield group, next(filter(None, map(norms.get, norm_names)), None)
        for layer in rest:
            # The keys and values of cross-attention come from another model.
            if not (
                names.CROSS_ATTENTION.search(layer.module)
                and names.KEY_OR_VALUE.fullmatch(layer.role)
            ):
                yield [layer], None

    def _offset_norms(self) -> None:
        """Finds the scales that moved from a norm to the columns of the layers that read it."""
        changed = [
            x for x in self.norms if not np.allclose(*x.read(0, 1), thresholds.MIN_NORM_CHANGE, 0)
        ]
        groups = list(self._groups())
        # The norms whose readers are known by name offset no other layer.
        free = [norm for norm in changed if all(norm is not named for _, named in groups)]
        known = self.model.norm_offset
        for group, named in groups:
            candidates = [
                (norm, offset, _divisors(norm, offset))
                for norm in ([named] if named in changed else [] if named else free)
                if all(norm.inputs == layer.inputs for layer in group)
                for offset in ((0, 1) if known is None else (known,))
            ]
            if not candidates:
                continue
            samples = list(map(RowSample, group[:_SAMPLED_READERS]))
            misfits = [
                sum(sample.misfit(sample.completed(factors)) for sample in samples)
                for *_, factors in candidates
            ]
            if min(misfits) < sum(sample.misfit(1.0) for sample in samples):
                norm, offset, factors = candidates[int(np.argmin(misfits))]
                readers = [x for layers, other in groups if other is norm for x in layers]
                self._move_from_norm(norm, factors, readers or group)
                if norm.got.name in self.new_norms and (known is None or not named):
                    self._assume(
                        norm, Assumed.NORM_BY_ONE_PLUS_WEIGHT if offset else Assumed.NORM_BY_WEIGHT
                    )

    def _move_from_norm(self, norm: Layer, factors: Array, readers: Sequence[Layer]) -> None:
        # The norm is taken as it is only where the factors account for its change.
        got, original = (part[0] for part in norm.read(0, 1))
        has_gaps, is_unexplained = np.isnan(factors).any(), (factors == 1) & (got != original)
        if is_unexplained.any() or any(layer.inputs != norm.inputs for layer in readers):
            return
        self.new_norms.add(norm.got.name)
        for layer in readers:
            own = RowSample(layer).completed(factors) if has_gaps else factors
            self.columns[layer.got.name] = own
            self.uncertainty[layer.got.name] = thresholds.FACTOR_UNCERTAINTY
        self._scale_bias(norm, 1 / np.nan_to_num(factors, nan=1), thresholds.FACTOR_UNCERTAINTY)

    def _scale_bias(self, layer: Layer, factors: Array, uncertainty: float) -> None:
        bias = self.layers.get(f"{layer.module}.bias")
        if bias and bias.got.shape == factors.shape:
            self.columns[bias.got.name], self.uncertainty[bias.got.name] = factors, uncertainty

    def _row_factors(self, layer: Layer) -> tuple[Array, float]:
        """The factor of each row, and the relative error that is usually left beside it."""
        columns, factors, errors = self.columns.get(layer.got.name, 1), [], []
        for first, last in spans(0, layer.rows, max(CHUNK // layer.inputs, 1)):
            got, original = layer.read(first, last)
            factors.append(fitted_factors(got, original * columns, 1))
            left = got - original * columns * factors[-1][:, None]
            errors.append(np.square(left).sum(1) / np.square(got).sum(1).clip(1e-300))
        return np.concatenate(factors), float(np.sqrt(np.median(np.concatenate(errors))))

    def _offset_rows(self, layer: Layer, reader: Layer, is_activated: bool) -> None:
        """Fits factors to the layer's rows, and keeps them if they fit the reader's columns too."""
        # Of the usual activations, only ReLU lets a factor through.
        if is_activated and self.model.activation not in (None, "relu"):
            return
        # Of a fused layer, only the last part feeds the reader.
        count = layer.rows
        if "qkv" in layer.role or layer.role.startswith("gate_up"):
            count = (layer.rows - reader.inputs) // 2 if "qkv" in layer.role else reader.inputs
        if not 0 < count <= layer.rows or reader.got.name in self.columns:
            return
        found, error = self._row_factors(layer)
        sample, moved = RowSample(reader), found[-count:]
        by_head_size = _by_head(1 / moved, reader.inputs, self.model.heads)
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
        # A factor fitted to n normal weights has a standard deviation of error * sqrt(3 / n), and
        # the cast biases it by the order of the squared error.
        by_chance = thresholds.CHANCE_DEVIATIONS * error * np.sqrt(3 / layer.inputs)
        uncertainty = (
            thresholds.FACTOR_UNCERTAINTY + by_chance + thresholds.SHRINKAGE_FACTOR * error**2
        )
        self.rows[layer.got.name], self.columns[reader.got.name] = rows, columns
        self.uncertainty[layer.got.name] = self.uncertainty[reader.got.name] = uncertainty
        self._scale_bias(layer, rows, uncertainty)
        if is_activated and not self.model.activation:
            self._assume(layer, Assumed.RELU)
        if is_grouped and not self.model.heads:
            self._assume(layer, Assumed.HEAD_SIZE, size)

    def smoothed(self) -> Iterator[tuple[str, Smoothed]]:
        for name in self.new_norms:
            norm = self.layers[name]
            yield name, Smoothed(norm.got, 0, norm.original, 1, self.assumptions.get(name, ()))
        for name, uncertainty in self.uncertainty.items():
            layer, factors = self.layers[name], (self.rows.get(name), self.columns.get(name))
            inverses = [None if part is None else 1 / part for part in factors]
            smoothed = Smoothed(
                _scaled(layer.original, *factors),
                float(uncertainty),
                _scaled(layer.got, *inverses),
                max(float(part.max() / part.min()) for part in factors if part is not None),
                self.assumptions.get(name, ()),
            )
            yield name, smoothed


def smoothed_tensors(
    pairs: Sequence[Pair],
    doubtful: Sequence[str],
    architecture_of: Callable[[str], Architecture],
) -> dict[str, Smoothed]:
    """The tensors that moved scales have changed. Only blocks with a doubtful one are searched."""
    blocks: dict[str, list[Layer]] = {block: [] for block in map(names.block_of, doubtful)}
    for got, original in pairs:
        if got.shape and (layers := blocks.get(names.block_of(got.name))) is not None:
            layers.append(Layer(got, replace(original, shape=got.shape)))
    found = (_ModelBlock(layers, architecture_of(block)) for block, layers in blocks.items())
    return dict(entry for block in found for entry in block.smoothed())
