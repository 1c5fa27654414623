"""Finds the scales that AWQ or SmoothQuant moved between a layer and the one before it.

Smoothing multiplies a layer's columns by some factors. It divides the source of the layer's inputs,
a norm or the rows of another layer, by the same factors, so that the model computes what it did.

Here one set of factors is applied to the originals of both, so any change that does not offset is
left as an error. If the names or the config tell how two layers meet, only that is tried.
Otherwise the best fit is taken, and is reported as an assumption.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from bf16cli.commands.compare.pairing import Pair
from bf16cli.commands.compare.quantised import layer_names as names
from bf16cli.commands.compare.quantised.architecture import Architecture
from bf16cli.commands.compare.quantised.layer_moves import find_moves_between_layers
from bf16cli.commands.compare.quantised.layers import Layer
from bf16cli.commands.compare.quantised.moves import Moves, Smoothed
from bf16cli.commands.compare.quantised.norm_moves import find_moves_from_norms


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
    found: dict[str, Smoothed] = {}
    for block, layers in blocks.items():
        moves = Moves(layers, architecture_of(block))
        # A layer's rows are fitted once the factors of its columns are known.
        find_moves_from_norms(moves)
        find_moves_between_layers(moves)
        found.update(moves.smoothed())
    return found
