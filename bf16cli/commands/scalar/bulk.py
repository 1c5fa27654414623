"""Many operands of `encode` or `decode` at once, as bare lines."""

from collections.abc import Sequence

import numpy as np

from bf16cli.formats.arrays import round_array
from bf16cli.formats.decimals import read_decimals
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import hex_lines, to_bits
from bf16cli.formats.rounding import Rounding


def encode_lines(tokens: Sequence[str], fmt: Format, rounding: Rounding, position: int) -> str:
    """Raises ValueError unless all tokens are plain decimals."""
    with np.errstate(all="ignore"):
        values = read_decimals(tokens, fmt, is_strict=True)
        words = to_bits(round_array(values, fmt, rounding, position), fmt)
    return hex_lines(words, fmt, b"0x").decode()
