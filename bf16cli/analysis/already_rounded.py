"""Notices wide data that was rounded before it was saved."""

from collections.abc import Iterable, Iterator

import numpy as np

from bf16cli.formats.arrays import Array, spacing
from bf16cli.formats.elements import Format
from bf16cli.records.common import Finding
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import listed


def _uses_last_bits(values: Array, fmt: Format) -> bool:
    """As measured data does, and labels such as 1 and 0.5 do not."""
    fractional = values[np.isfinite(values) & (values != np.rint(values))]
    return bool((fractional / spacing(fractional, fmt) % 4).any())


def already_rounded(
    tensors: Iterable[Tensor], fmt: Format, is_known_exact: bool = False
) -> Iterator[Finding]:
    rounded = [
        tensor
        for tensor in tensors
        if tensor.element.is_float and not tensor.is_literal and not tensor.narrow_format
        if not tensor.quantised
        if is_known_exact or tensor.is_exact_in(fmt)
        if any(_uses_last_bits(values, fmt) for values in tensor.chunks())
    ]
    if rounded:
        names = listed([tensor.name for tensor in rounded], 2)
        yield Finding(
            "already-rounded",
            sum(tensor.count for tensor in rounded),
            f"Every value of {names} is already exact in {fmt.name}: it was rounded before it was"
            " saved, so the cast only looks harmless. Save it from an f32 run to see the cost.",
        )
