"""Boils tensors down to what is needed to find them on the other side."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.recorded import Constant, Fingerprints, Weight
from bf16cli.commands.diff.tolerances import HUGE
from bf16cli.dispatch.values import NARROW

# With this many projections, a distance comes out within a factor of 2 in 98 cases of 100.
_PROJECTIONS = 8
# A weight is hashed in pieces of this many values, which fit the processor's cache.
_PIECE = 1 << 17
# A table with more values is a weight that was cast or merged. Nothing is kept of its values.
LARGEST_TABLE = 1 << 17


def array_of(tensor: Tensor) -> np.ndarray:
    """It may share the tensor's memory."""
    values = tensor.detach().cpu().resolve_neg()
    is_small_float = values.is_floating_point() and values.itemsize < 4
    return np.asarray((values.float() if is_small_float else values).numpy())


@lru_cache(64)
def _projection(width: int) -> np.ndarray:
    drawn = np.random.default_rng(width).standard_normal((width, _PROJECTIONS), np.float32)
    return np.asarray(drawn / np.float32(_PROJECTIONS**0.5))


def fingerprints_of(values: np.ndarray, axis: int) -> Fingerprints | None:
    width = values.shape[axis]
    if width < thresholds.MIN_WIDTH:
        return None
    rows = np.moveaxis(values, axis, -1).reshape(-1, width).astype(np.float32, copy=False)
    ordered = np.sort(rows)
    least, most = ordered[:, 0], ordered[:, -1]
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    is_telling = (least > -HUGE) & (most < HUGE) & (least < most) & (norms > 0) & (norms < np.inf)
    cliff = 4.0**thresholds.CLIFF
    if (is_large := np.maximum(-least, most) > cliff).any():
        # A finite mask would make any two rows look alike.
        sizes = np.sort(np.abs(rows[is_large]))
        is_cliff = (sizes[:, 1:] / cliff > sizes[:, :-1]) & (sizes[:, :-1] > 0)
        is_telling[is_large] &= ~(is_cliff & (sizes[:, 1:] > cliff)).any(1)
    if not is_telling.all():
        rows, ordered, norms = rows[is_telling], ordered[is_telling], norms[is_telling]
    if not len(rows):
        return None
    projection, scale = _projection(width), norms[:, None]
    return Fingerprints(width, norms, ordered @ projection / scale, rows @ projection / scale)


def moments_of(values: np.ndarray) -> tuple[float, ...]:
    """Empty for a mask or a constant, which each side may spell in its own way."""
    flat = values.astype(np.float64).ravel()
    least, most = flat.min(), flat.max()
    if not -HUGE < least < most < HUGE or ((flat == least) | (flat == most)).all():
        return ()
    return float(np.sqrt(np.mean(flat * flat))), float(np.abs(flat).mean()), float(flat.mean())


def _hashes(values: Tensor) -> Tensor:
    """The same for a value in any format. That of zero is zero, so padding changes no sum."""
    bits = (values.float() + 0.0).view(torch.int32)
    bits ^= bits >> 15
    bits *= 0x2C1B3C6D
    bits ^= bits >> 12
    return bits


def weight_of(name: str, tensor: Tensor, is_parameter: bool) -> Weight:
    lengths = [length for length in tensor.shape if length > 1] or [1]
    # A convolution has a row for each filter, and a stack of experts the rows of each expert.
    is_stack = len(lengths) == 3 and lengths[-1] >= thresholds.FEW_VALUES
    count = 1 if len(lengths) == 1 else lengths[0] * lengths[1] if is_stack else lengths[0]
    matrix = tensor.reshape(count, -1)
    rows, columns = [], torch.zeros(matrix.shape[1], dtype=torch.int64, device=tensor.device)
    for piece in matrix.split(max(1, _PIECE // matrix.shape[1])):
        hashes = _hashes(piece).long()
        rows.append(hashes.sum(1))
        columns += hashes.sum(0)
    by_row = array_of(torch.cat(rows))
    by_column = array_of(columns) if count > 1 else by_row
    return Weight(name, tuple(tensor.shape), is_parameter, int(by_row.sum()), by_row, by_column)


def hash_of(tensor: Tensor) -> int:
    return sum(int(_hashes(piece).sum()) for piece in tensor.reshape(-1).split(_PIECE))


def edges_of(matrix: Tensor) -> tuple[int, ...]:
    is_square = matrix.ndim == 2 and matrix.shape[0] == matrix.shape[1] > 1
    return (hash_of(matrix[0]), hash_of(matrix[:, 0])) if is_square else ()


def fits_narrow(tensor: Tensor) -> bool:
    """Whether all its values are those of one narrow format."""
    return any(torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) for dtype in NARROW)


def _looks_rounded(tensor: Tensor) -> bool:
    """Whether it is narrow, and has a value that is neither whole nor as short as 0.375."""
    if tensor.dtype not in NARROW:
        return False
    values = tensor.float()
    return bool(((values.frexp().mantissa * 16).frac().ne(0) & values.frac().abs().gt(0)).any())


def constant_of(name: str, tensor: Tensor) -> Constant:
    values = np.sort(array_of(tensor), None) if tensor.numel() <= LARGEST_TABLE else np.empty(0)
    return Constant(name, values, _looks_rounded(tensor))
