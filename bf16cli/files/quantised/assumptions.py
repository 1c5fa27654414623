"""The notes on a checkpoint whose weights could have been read in another way."""

from collections.abc import Iterator, Mapping

from bf16cli.files.quantised.arrangement import tiled_shape
from bf16cli.files.quantised.config import Config
from bf16cli.files.quantised.weights import Weight
from bf16cli.text import listed


def assumptions(config: Config, weights: Mapping[str, Weight]) -> Iterator[str]:
    """What the tensors cannot confirm of the way in which they were read."""
    grids = (w.dequantiser.scale.shape for w in weights.values() if w.layout.may_be_tiled)
    if not config.place and any(len(g) == 2 and g == tiled_shape(g) for g in grids):
        yield (
            "no config or marker gives the order of the scales, so they are read row by row, as"
            " ModelOpt and compressed-tensors store them. A file for ComfyUI needs its markers."
        )
    blocked = [name for name, w in weights.items() if w.scheme == "fp8_block"]
    ragged = [name for name in blocked if weights[name].has_partial_blocks()]
    if ragged and not config.blocks:
        yield (
            "no config gives the size of the blocks, so they are taken as 128x128, with smaller"
            f" ones at the edges of {listed(ragged, 3)}. Other sizes would fit the scales too."
        )
    if padded := [name for name, weight in weights.items() if weight.may_be_padded()]:
        yield (
            f"the zeros in the last rows or columns of {listed(padded, 3)} may be padding."
            " The file does not give the shape without them; only an original can."
        )
