"""Casts PyTorch's tensors as `bf16cli.cast` does, and keeps a model's casts between its calls."""

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.memory import free_bytes
from bf16cli.commands.trace.quantising.layers import Layer
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import round_array
from bf16cli.formats.rounding import NEAREST
from bf16cli.formats.scaled import AnyFormat, ScaledFormat
from bf16cli.reporter import Reporter
from bf16cli.tensors.adapters import from_torch
from bf16cli.tensors.scaling import Scaling


@np.errstate(all="ignore")
def _cast_matrix(matrix: Tensor, fmt: AnyFormat) -> tuple[Tensor, int]:
    """The values in the matrix's own type, and the bits that the format takes for them."""
    given, result = (
        from_torch("", matrix.contiguous()),
        torch.empty(matrix.shape, dtype=matrix.dtype),
    )
    flat = result.view(-1)
    if not isinstance(fmt, ScaledFormat):
        for start, stop in given.spans():
            flat[start:stop] = torch.from_numpy(round_array(given.values(start, stop), fmt))
        return result.to(matrix.device), given.count * fmt.width
    scaling = Scaling(given, fmt, NEAREST)
    cast = scaling.result()
    for start, stop in scaling.tiling.pieces(0, given.count):
        flat[start:stop] = torch.from_numpy(cast.values(start, stop))
    return result.to(matrix.device), fmt.bits(given.count, scaling.tiling.blocks)


def cast_input(values: Tensor, axis: int, fmt: AnyFormat) -> Tensor:
    """With a row for each token or pixel, so that the blocks lie along `axis`."""
    rows = values.detach().movedim(axis, -1)
    return _cast_matrix(rows.reshape(-1, rows.shape[-1]), fmt)[0].view(rows.shape).movedim(-1, axis)


@fast_dataclass
class CastLayer:
    # One for each of the layer's weights.
    values: list[Tensor]
    bits: int


def _cast_weight(weight: Tensor, output_axis: int, fmt: ScaledFormat) -> tuple[Tensor, int]:
    rows = weight.transpose(0, output_axis)
    cast, bits = _cast_matrix(rows.flatten(1), fmt)
    return cast.view(rows.shape).transpose(0, output_axis), bits


def _cast_layer(layer: Layer, fmt: ScaledFormat) -> CastLayer:
    values, bits = [], 0
    for weight in map(Tensor.detach, layer.weights):
        matrices = weight if layer.has_experts else [weight]
        casts, sizes = zip(
            *(_cast_weight(m, layer.output_axis, fmt) for m in matrices), strict=True
        )
        cast = torch.stack(casts) if layer.has_experts else casts[0]
        # The model may rely on the weight's strides.
        is_alike = cast.stride() == weight.stride()
        values.append(cast if is_alike else torch.empty_like(weight).copy_(cast))
        bits += sum(sizes)
    return CastLayer(values, bits)


Casts = dict[str, CastLayer]


def weight_bytes(layers: list[Layer]) -> int:
    return sum(weight.nbytes for layer in layers for weight in layer.weights)


class CastStore:
    """Casts a model once for all of a script's calls, if it stays as it is and there is room."""

    def __init__(self, formats_to_keep: int) -> None:
        self._formats_to_keep, self._keeps = formats_to_keep, False
        self._sums: list[object] = []
        self._kept: dict[str, Casts] = {}

    def look_at(self, layers: list[Layer]) -> None:
        """Call this for each call of the model. A weight's sum shows whether it has changed."""
        if not self._formats_to_keep:
            return
        weights = [weight for layer in layers for weight in layer.weights]
        sums: list[object] = [
            (
                id(w),
                w.dtype,
                w.device,
                w.sum(dtype=torch.promote_types(w.dtype, torch.float32)).item(),
            )
            for w in weights
        ]
        if sums != self._sums:
            self._sums, self._kept = sums, {}
            # Half of what is free is left for the script, and for the runs.
            needed = 2 * (self._formats_to_keep + 1) * weight_bytes(layers)
            self._keeps = needed < free_bytes(weights[0].device)

    def casts(self, layers: list[Layer], fmt: ScaledFormat, reporter: Reporter) -> Casts:
        if casts := self._kept.get(fmt.name, {}):
            return casts
        for number, layer in enumerate(layers):
            reporter.progress(f"casting to {fmt.name}", number, len(layers))
            casts[layer.name] = _cast_layer(layer, fmt)
        if self._keeps:
            self._kept[fmt.name] = casts
        return casts
