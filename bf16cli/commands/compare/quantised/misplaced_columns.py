"""Finds columns that fit the original better with the scales of another group than their own.

A lost or shuffled g_idx does that. Calibration does not, however large its error is.
"""

import numpy as np

from bf16cli.commands.compare import thresholds
from bf16cli.formats.arrays import Array
from bf16cli.tensors.tensor import Quantised, Tensor


def _misfits(codes: Array, scales: Array, zeros: Array, original: Array) -> Array:
    """For each column and group, the share of the column's square that no factor explains.

    The factor is free, or else a noisy column would prefer any group with smaller scales.
    """
    shifts = scales * zeros
    along = (codes * original).T @ scales - original.T @ shifts
    squares = np.square(codes).T @ np.square(scales) - 2 * codes.T @ (scales * shifts)
    squares += np.square(shifts).sum(axis=0)
    misfits: Array = 1 - np.nan_to_num(
        along**2 / (squares * np.square(original).sum(axis=0)[:, None]), posinf=0
    )
    return misfits


@np.errstate(all="ignore")
def misplaced_share(stored_as: Quantised, original: Tensor) -> float:
    """The share of such columns, by the first rows. `original` has its columns group by group."""
    length, width = original.shape[-1], stored_as.block[1]
    rows = min(original.count // length, thresholds.ROWS_TO_PLACE_COLUMNS)
    if not stored_as.first_rows or width >= length or rows < thresholds.RUN_LENGTH:
        return 0.0
    wanted = original.values(0, rows * length).reshape(rows, length).astype(float)
    misfits = _misfits(*stored_as.first_rows(rows), wanted)
    own = misfits[np.arange(length), np.arange(length) // width]
    return float(np.mean(misfits.min(axis=1) < thresholds.MAX_MISFIT_LEFT * own))
