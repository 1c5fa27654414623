"""Takes out the scales that AWQ or SmoothQuant moved between a layer and the one before it.

They multiply a layer's columns, and divide what makes its inputs: a norm, or the rows of another
layer. The model then computes what it did. Both originals get the same factors here, so whatever
does not offset is left as an error. Where the names or the config tell how two layers meet, only
that reading is tried. Where nothing does, the reading is recorded as an assumption.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bf16cli.commands.check.architecture import Architecture
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import BF16
from bf16cli.tensors.tensor import CHUNK, Tensor, computed_from, spans

# The layers that read a block's norm, and the names of that norm. The first that a block has is it.
_READERS = {
    r"(to_|w)?[qkv](_proj)?|query|key|value|qkv(_proj)?|query_key_value|Wqkv|q_a_proj"
    r"|kv_a_proj_with_mqa": (
        *("input_layernorm", "attention_norm", "attn_norm", "self_attn_layer_norm", "ln_1"),
        "norm1",
    ),
    r"(gate|up|gate_up)(_proj)?|w[13]|fc1|router|shared_expert_gate|dense_h_to_4h": (
        *("pre_feedforward_layernorm", "post_attention_layernorm", "ffn_norm", "final_layer_norm"),
        # In a parallel block, one norm serves both attention and the MLP.
        *("ln_2", "norm3", "norm2", "input_layernorm"),
    ),
    "q_b_proj": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
    "lm_head|embed_out": ("norm", "final_layernorm", "final_layer_norm"),
}
# These have the names of attention's layers, but not their input.
_OTHER_INPUT = re.compile(r"cross|encoder_attn|attn2")
_KEY_OR_VALUE = re.compile(r"(to_|w)?(k|v|kv)(_proj)?|key|value")
# These norms act on a layer's output, which goes on to the residual stream or to the scores.
_OF_AN_OUTPUT = re.compile(
    r"output\.LayerNorm$|post_(feedforward|mlp|self_attn)_layernorm$|\b([qkv]_(layer)?norm|norm_[qk])$"
)
_VALUE = r"(to_|w)?v(_proj)?|value|qkv(_proj)?|Wqkv"
# The layers whose outputs may reach another one linearly, with the names of that one.
_FEEDS = {
    _VALUE: ("o_proj", "out_proj", "wo", "dense", "proj", "o", "to_out.0", "output.dense"),
    r"(gate_)?up(_proj)?|w3|fc1": ("down_proj", "w2", "fc2", "down"),
}
# With one of these in its module, a layer is a factor of a product, and no activation follows it.
_GATES = ("gate_proj", "gate", "w1", "gate_up_proj", "gate_up")
# A norm between two layers of a module undoes the first one's factors.
_INNER_NORM = re.compile(r"(attn|ffn)_sub_norm|v_norm|inner_attn_ln|ffn_layernorm")
# From the heads of toy models to twice those of Gemma, which has the largest in common use.
_HEAD_SIZES = range(4, 513)
# A repeated block's name ends in its number.
_BLOCK = re.compile(r"(.*?\.)??\d+\.(?=.+\.)")
# A factor comes from a norm's rounded weights. It may have been rounded too, as was the product.
_SLACK_OF_A_NORM = 1.5 * BF16.epsilon
# Three runs of this many rows fit a column's factor to a tenth of the format's error.
_SAMPLED_ROWS = 32
# Factors that lessen a squared error by under 2% may be noise, and change no verdict.
_CLEARLY_LESS = 0.98


@fast_dataclass
class Expected:
    """What a tensor should be, once the moved scales are applied to its original."""

    tensor: Tensor
    # How far the factors may be from those that were used, as a share of them.
    slack: float
    # The tensor as it is, with the scales taken out, and so in the original's terms.
    restored: Tensor
    # The largest factor, divided by the least.
    span: float = 1.0
    # What must be true of the model for the scales to offset, where nothing tells that it is.
    assumptions: Sequence[str] = ()


@fast_dataclass
class _Layer:
    got: Tensor
    original: Tensor

    @property
    def module(self) -> str:
        return self.got.name.removesuffix(".weight")

    @property
    def role(self) -> str:
        return self.module.rpartition(".")[2]

    @property
    def parent(self) -> str:
        """What goes before the names of its neighbours. BERT keeps Q, K and V one level down."""
        return self.module.removesuffix(self.role).removesuffix("self.")

    @property
    def inputs(self) -> int:
        return self.got.shape[-1]

    @property
    def rows(self) -> int:
        return self.got.count // self.inputs

    def read(self, first: int, last: int) -> tuple[Array, Array]:
        got, original = (
            tensor.values(first * self.inputs, last * self.inputs).reshape(-1, self.inputs)
            for tensor in (self.got, self.original)
        )
        return got.astype(np.float64), original.astype(np.float64)


def _slopes(got: Array, original: Array, axis: int) -> Array:
    """The least-squares factor of each row or column. It is 1 where none can be had."""
    slopes = (got * original).sum(axis) / np.square(original).sum(axis)
    return np.where((slopes > 0) & (slopes < np.inf), slopes, 1)


@fast_dataclass
class _Sample:
    """Rows from the start, the middle and the end of a layer."""

    layer: _Layer

    @cached_property
    def rows(self) -> tuple[Array, Array]:
        count = self.layer.rows
        firsts = {max(count - _SAMPLED_ROWS, 0) * half // 2 for half in range(3)}
        parts = [self.layer.read(first, min(first + _SAMPLED_ROWS, count)) for first in firsts]
        got, original = map(np.concatenate, zip(*parts, strict=True))
        return got, original

    def misfit(self, columns: Array | float) -> float:
        """The squared relative error with these factors, and with the best ones for the rows."""
        got, original = self.rows
        meant = original * columns
        meant *= _slopes(got, meant, 1)[:, None]
        return float(np.nanmean(np.square(got - meant).sum(1) / np.square(got).sum(1).clip(1e-300)))

    def completed(self, columns: Array) -> Array:
        """With its own factors for the columns that have NaN, since a weight of 0 tells none."""
        got, original = self.rows
        rows = _slopes(got, original * np.nan_to_num(columns), 1)
        return np.where(np.isnan(columns), _slopes(got, original * rows[:, None], 0), columns)


def _divisors(norm: _Layer, offset: int) -> Array:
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


def _norms_of_inputs(norms: Sequence[_Layer], model: Architecture) -> list[_Layer]:
    """Those that may feed nothing but layers, which can then offset them."""
    roles = {norm.role for norm in norms}
    # OLMo 2 has Llama's name for a norm that acts on attention's output. Gemma 2 has it too.
    follows_attention = {"pre_feedforward_layernorm", "post_feedforward_layernorm"} & roles
    return [
        norm
        for norm in norms
        if not (model.is_post_norm or _OF_AN_OUTPUT.search(norm.module))
        and not (follows_attention and norm.role == "post_attention_layernorm")
    ]


class _Block:
    """The factors that were moved within one of a model's repeated blocks."""

    def __init__(self, layers: Sequence[_Layer], model: Architecture) -> None:
        self.layers, self.model = {layer.got.name: layer for layer in layers}, model
        weights = [layer for layer in layers if not layer.got.name.endswith("bias")]
        vectors = [layer for layer in weights if len(layer.got.shape) == 1]
        self.norms = _norms_of_inputs(vectors, model)
        self.matrices = [
            x
            for x in weights
            if len(x.got.shape) > 1 and ("embed" not in x.role or x.role == "embed_out")
        ]
        self.rows: dict[str, Array] = {}
        self.columns: dict[str, Array] = {}
        self.slack: dict[str, float] = {}
        self.assumptions: dict[str, list[str]] = {}
        self.new_norms: set[str] = set()
        self._offset_norms()
        by_module = {layer.module: layer for layer in self.matrices if len(layer.got.shape) == 2}
        normed = {norm.parent for norm in vectors if _INNER_NORM.fullmatch(norm.role)}
        for layer in by_module.values():
            for roles, fed in _FEEDS.items():
                reader = next(filter(None, (by_module.get(layer.parent + r) for r in fed)), None)
                if reader and re.fullmatch(roles, layer.role) and layer.parent not in normed:
                    is_gated = layer.role != "fc1" and any(
                        layer.parent + gate in by_module for gate in _GATES
                    )
                    self._offset_rows(layer, reader, is_activated=roles != _VALUE and not is_gated)

    def _assume(self, layer: _Layer, assumption: str) -> None:
        self.assumptions.setdefault(layer.got.name, []).append(assumption)

    def _groups(self) -> Iterator[tuple[list[_Layer], _Layer | None]]:
        """The layers that share an input, with the norm that makes it, if their names tell that."""
        rest, norms = self.matrices, {norm.role: norm for norm in self.norms}
        for roles, names in _READERS.items():
            group = [
                layer
                for layer in rest
                if re.fullmatch(roles, layer.role) and not _OTHER_INPUT.search(layer.module)
            ]
            rest = [layer for layer in rest if layer not in group]
            if group:
                yield group, next(filter(None, map(norms.get, names)), None)
        for layer in rest:
            # The keys and values of cross-attention come from another model.
            if not (_OTHER_INPUT.search(layer.module) and _KEY_OR_VALUE.fullmatch(layer.role)):
                yield [layer], None

    def _offset_norms(self) -> None:
        changed = [x for x in self.norms if not np.allclose(*x.read(0, 1), BF16.epsilon / 2, 0)]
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
            # All that read a norm must offset it, so a few of a mixture's experts decide for all.
            samples = list(map(_Sample, group[:4]))
            misfits = [
                sum(sample.misfit(sample.completed(factors)) for sample in samples)
                for *_, factors in candidates
            ]
            if min(misfits) < sum(sample.misfit(1.0) for sample in samples):
                norm, offset, factors = candidates[int(np.argmin(misfits))]
                readers = [x for layers, other in groups if other is norm for x in layers]
                self._move_from_norm(norm, factors, readers or group)
                if norm.got.name in self.new_norms and (known is None or not named):
                    factor = "1 plus its weight, as in Gemma," if offset else "its weight"
                    self._assume(
                        norm,
                        f"{norm.module} multiplies by {factor} and feeds only the layers that"
                        " offset it",
                    )

    def _move_from_norm(self, norm: _Layer, factors: Array, readers: Sequence[_Layer]) -> None:
        # The norm is taken as it is only where the factors account for its change.
        got, original = (part[0] for part in norm.read(0, 1))
        has_gaps, is_unexplained = np.isnan(factors).any(), (factors == 1) & (got != original)
        if is_unexplained.any() or any(layer.inputs != norm.inputs for layer in readers):
            return
        self.new_norms.add(norm.got.name)
        for layer in readers:
            own = _Sample(layer).completed(factors) if has_gaps else factors
            self.columns[layer.got.name] = own
            self.slack[layer.got.name] = _SLACK_OF_A_NORM
        self._scale_bias(norm, 1 / np.nan_to_num(factors, nan=1), _SLACK_OF_A_NORM)

    def _scale_bias(self, layer: _Layer, factors: Array, slack: float) -> None:
        bias = self.layers.get(f"{layer.module}.bias")
        if bias and bias.got.shape == factors.shape:
            self.columns[bias.got.name], self.slack[bias.got.name] = factors, slack

    def _row_factors(self, layer: _Layer) -> tuple[Array, float]:
        """The factor of each row, and the relative error that is usually left beside it."""
        columns, factors, errors = self.columns.get(layer.got.name, 1), [], []
        for first, last in spans(0, layer.rows, max(CHUNK // layer.inputs, 1)):
            got, original = layer.read(first, last)
            factors.append(_slopes(got, original * columns, 1))
            left = got - original * columns * factors[-1][:, None]
            errors.append(np.square(left).sum(1) / np.square(got).sum(1).clip(1e-300))
        return np.concatenate(factors), float(np.sqrt(np.median(np.concatenate(errors))))

    def _offset_rows(self, layer: _Layer, reader: _Layer, is_activated: bool) -> None:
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
        sample, moved = _Sample(reader), found[-count:]
        readings = _by_head(1 / moved, reader.inputs, self.model.heads)
        is_grouped = count != reader.inputs
        if not readings or (is_grouped and not re.fullmatch(_VALUE, layer.role)):
            return
        size = min(readings, key=lambda size: sample.misfit(readings[size]))
        columns = readings[size]
        got, original = sample.rows
        # A cast shrinks both layers a little. Each is left with its half of that.
        shrinkage = float(np.sqrt(np.median(_slopes(got, original * columns, 0))))
        columns *= shrinkage
        # The factors must bring both layers nearer, or else one of them has changed by itself.
        left, before = (np.square(got - original * factors).sum() for factors in (columns, 1))
        helps_layer = np.square(moved - moved / shrinkage).sum() < np.square(moved - 1).sum()
        if not (left < _CLEARLY_LESS * before and helps_layer):
            return
        rows = np.concatenate([np.ones(layer.rows - count), moved / shrinkage])
        # Six standard deviations of a fitted factor, whose noise grows as the few largest weights.
        slack = _SLACK_OF_A_NORM + 6 * error * np.sqrt(3 / layer.inputs) + 2 * error**2
        self.rows[layer.got.name], self.columns[reader.got.name] = rows, columns
        self.slack[layer.got.name] = self.slack[reader.got.name] = slack
        self._scale_bias(layer, rows, slack)
        if is_activated and not self.model.activation:
            self._assume(layer, f"the activation after {layer.module} is ReLU")
        if is_grouped and not self.model.heads:
            self._assume(layer, f"a head of {layer.module} has {size} values")

    def expected(self) -> Iterator[tuple[str, Expected]]:
        for name in self.new_norms:
            norm = self.layers[name]
            yield name, Expected(norm.got, 0, norm.original, 1, self.assumptions.get(name, ()))
        for name, slack in self.slack.items():
            layer, factors = self.layers[name], (self.rows.get(name), self.columns.get(name))
            inverses = [None if part is None else 1 / part for part in factors]
            expected = Expected(
                _scaled(layer.original, *factors),
                float(slack),
                _scaled(layer.got, *inverses),
                max(float(part.max() / part.min()) for part in factors if part is not None),
                self.assumptions.get(name, ()),
            )
            yield name, expected


def _block_of(name: str) -> str:
    return block[0] if (block := _BLOCK.match(name)) else name[: name.rfind("/") + 1]


def without_moved_scales(
    pairs: Sequence[tuple[Tensor, Tensor]],
    suspects: Sequence[str],
    architecture_of: Callable[[str], Architecture],
) -> Mapping[str, Expected]:
    """For each tensor that a moved scale has changed. Only the suspects' blocks are searched."""
    blocks: dict[str, list[_Layer]] = {block: [] for block in map(_block_of, suspects)}
    for got, original in pairs:
        if got.shape and (layers := blocks.get(_block_of(got.name))) is not None:
            layers.append(_Layer(got, replace(original, shape=got.shape)))
    found = (_Block(layers, architecture_of(block)) for block, layers in blocks.items())
    return dict(entry for block in found for entry in block.expected())
