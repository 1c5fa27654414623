"""The tensors that stand beside a weight, and that may change what its stored values mean."""

import re
from collections.abc import Iterable, Iterator, Mapping

from bf16cli.files.quantisation_signs import WEIGHT_NAME
from bf16cli.tensors.tensor import Tensor

# A word that quantisers use for what they store beside a weight. Models use some of them too.
_QUANTISERS_WORD = re.compile(r"scal(e|ing)|a(bs)?max|quant|zero|g_idx|^scb$", re.I)
# Beside a weight whose scales were found, these names also suggest that more must be applied.
_SECOND_SCALE = re.compile(r"smooth|awq", re.I)
# ModelOpt's state dicts keep the largest activation that calibration saw.
_LARGEST_ACTIVATION = ("input_quantizer._amax", "output_quantizer._amax")
# What a quantised layer keeps for its inputs and outputs, perhaps after the name of its weight.
_OF_ACTIVATIONS = re.compile(
    r"(.+proj_)?(input|output|activation|act)_(global_)?(scale(_inv|_ub)?|zero_point)"
    r"|activation_scaling_factor|qscale_act|scale_input"
)
# What attention keeps for a quantised cache, in its own module or in that of a projection.
_OF_THE_CACHE = re.compile(r"(kv?|v|q|prob)_(scale(_inv)?|zero(_point)?)")
# What an ordinary layer holds beside its weight.
_ORDINARY = re.compile(
    r"(^|_)bias(_[kv])?$|^(running_(mean|var)|num_batches_tracked|weight_shape)$"
)
# A layer has about ten tensors. Without a limit, a flat file of thousands takes quadratic time.
_MOST_SIBLINGS = 64
_BOUNDARY = re.compile(r"[._]")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_named_for_activations(name: str) -> bool:
    return bool(_OF_ACTIVATIONS.fullmatch(_leaf(name)) or _OF_THE_CACHE.fullmatch(_leaf(name)))


def activation_scales(tensors: Iterable[Tensor], weights: Iterable[Tensor]) -> Iterator[str]:
    """The names of the scales that these quantised weights keep for their activations.

    There is one number for each matrix, so a vector under such a name is something else.
    """
    matrices = {module_of(w.name): w.shape[0] if len(w.shape) > 2 else 1 for w in weights}
    parents = {*matrices, *map(module_of, matrices)}
    for tensor in tensors:
        module, _, leaf = tensor.name.rpartition(".")
        if _OF_THE_CACHE.fullmatch(leaf):
            if module in parents and tensor.count == 1:
                yield tensor.name
        elif _OF_ACTIVATIONS.fullmatch(leaf) and 0 < tensor.count <= matrices.get(module, 0):
            yield tensor.name


def _stems(name: str) -> Iterator[str]:
    """The names of what it may belong to, as l and l.weight for l.weight_scale."""
    yield module_of(name)
    yield from (name[: boundary.start()] for boundary in _BOUNDARY.finditer(name))
    if _QUANTISERS_WORD.search(name.partition(".")[0]):
        # As in scales.l.weight.
        yield name.partition(".")[2]


class Neighbours:
    """The tensors that no layout has used, by what they may belong to."""

    def __init__(self, unused: Mapping[str, Tensor | None]) -> None:
        """None stands for a tensor in another shard, of which only the name is known."""
        self._unused, self._by_stem = unused, dict[str, list[str]]()
        self._by_module: dict[str, list[str]] = {}
        for name in unused:
            if not _ORDINARY.search(_leaf(name)):
                for stem in set(_stems(name)):
                    self._by_stem.setdefault(stem, []).append(name)

    def named_after(self, name: str) -> list[str]:
        return self._by_stem.get(name, [])

    def _siblings(self, name: str) -> list[str]:
        """The others of its module that are likeliest to be scales: by their name, then by size."""

        def unlikeliness(other: str) -> tuple[bool, int]:
            tensor = self._unused[other]
            return not _QUANTISERS_WORD.search(_leaf(other)), tensor.count if tensor else 0

        module = module_of(name)
        if module not in self._by_module:
            inside = (other for other in self.named_after(module) if module_of(other) == module)
            self._by_module[module] = sorted(inside, key=unlikeliness)[:_MOST_SIBLINGS]
        return [other for other in self._by_module[module] if other != name]

    def of_scaled(self, weight: Tensor) -> list[str]:
        """What may have to be applied to a weight, besides the scales of its layout."""
        found = self.named_after(weight.name)
        if _leaf(weight.name) != "weight":
            # Its module holds other weights, and their parameters, too.
            return [name for name in found if _QUANTISERS_WORD.search(name[len(weight.name) :])]
        # All that lies under a layer serves its one weight.
        module = module_of(weight.name)
        below = self.named_after(module) if module else self._siblings(weight.name)
        return found + [name for name in below if self._may_scale_again(name, weight)]

    def _may_scale_again(self, name: str, weight: Tensor) -> bool:
        module, other = module_of(weight.name), self._unused[name]
        if _OF_THE_CACHE.fullmatch(_leaf(name)) or name.endswith(_LARGEST_ACTIVATION):
            return False
        if self._has_word(name, module) or _SECOND_SCALE.search(name.removeprefix(module)):
            return True
        # Whatever its name, a vector in the layer may have a factor for each row or column.
        is_inside = bool(module) and name.startswith(f"{module}.") and _leaf(name) != "weight"
        return is_inside and other is not None and other.count in weight.shape[-2:]

    def of_unscaled(self, stored: Tensor) -> list[str]:
        """What may be the scale of a narrow tensor that fits no layout, likeliest first."""
        module, _, leaf = stored.name.rpartition(".")
        is_weight = WEIGHT_NAME.search(f".{leaf}" if module else leaf) or _leaf(module) == "weight"
        if _QUANTISERS_WORD.search(leaf) and not is_weight:
            return []
        direct = [*self.named_after(stored.name), *self._siblings(stored.name)]
        # All that lies under a layer serves its one weight.
        below = self.named_after(module) if module and leaf == "weight" else []
        named = [
            name
            for name in (*direct, *below)
            if name != stored.name and self._has_word(name, module)
        ]
        unknown = [name for name in direct if is_weight and self._may_scale(name, stored)]
        return [name for name in (*named, *unknown) if not _is_named_for_activations(name)]

    def has_activation_scale(self, name: str) -> bool:
        return any(_OF_ACTIVATIONS.fullmatch(_leaf(other)) for other in self._siblings(name))

    @staticmethod
    def _has_word(name: str, module: str) -> bool:
        return bool(_QUANTISERS_WORD.search(name.removeprefix(module).lstrip(".")))

    def _may_scale(self, name: str, stored: Tensor) -> bool:
        """Whatever its name, a scale is smaller than its weight. A plain cast leaves one type."""
        other = self._unused[name]
        if other is None:
            return name.startswith(stored.name) or not WEIGHT_NAME.search(_leaf(name))
        # Outside any module lie a kernel's operands, which may be smaller too.
        is_operand = "." not in name and other.count not in (1, *stored.shape[:1])
        is_plain_cast = other.element == stored.element and other.element.is_float
        return other.count < stored.count and not is_plain_cast and not is_operand
