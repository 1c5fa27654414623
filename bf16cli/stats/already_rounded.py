"""Notices wide data that was rounded before it was saved, and tells it from integers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain

import numpy as np

from bf16cli.formats.arrays import Array, is_exact, spacing
from bf16cli.formats.elements import BF16, F16, Format
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.stats import thresholds
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import listed

# The formats that a run commonly rounds to before its results are widened and saved.
HALF_FORMATS = (BF16, F16)
# This many values show a grid, and cost nothing beside the pass over the whole tensor.
_SAMPLE = 1 << 12


class WhyWhole(Enum):
    """Why all the values of a tensor are whole numbers."""

    INTEGERS = auto()
    # The type that they are stored in has no fractions at their size.
    STORED = auto()
    # They were rounded to a narrower format, which has no fractions at their size.
    ROUNDED = auto()
    # The values cannot tell whether they are integers or were rounded.
    UNKNOWN = auto()


def _sample(tensor: Tensor) -> Array:
    """Some finite values other than zero, from the first chunk that has any."""
    for values in chain([tensor.values(0, min(tensor.count, _SAMPLE))], tensor.chunks()):
        if (kept := values[np.isfinite(values) & (values != 0)]).size:
            return np.asarray(kept[:_SAMPLE])
    return np.empty(0)


def _uses_last_bit(values: Array, fmt: Format) -> Array:
    found: Array = values / spacing(values, fmt) % 2 == 1
    return found


def _why_whole(sample: Array, fmt: Format) -> WhyWhole:
    """The sample must hold only whole numbers that are exact in the format."""
    distinct = np.unique(sample).astype(np.float64)
    # Negative where the format has fractions, so that being whole is evidence of an integer.
    bits = np.log2(spacing(distinct, fmt))
    has_repeats = thresholds.MIN_MEAN_REPEATS * distinct.size <= sample.size
    is_count = distinct.size == sample.size > 2 and not np.diff(distinct, 2).any()
    if -bits[bits < 0].sum() >= thresholds.MIN_EVIDENCE_BITS or is_count:
        return WhyWhole.INTEGERS
    # Rounding shows in two ways: it merges neighbours, and it uses the format's last bit in each
    # binade. One binade alone could be a grid of integers, so it takes two such signs.
    binades = np.unique(bits[(bits > 0) & _uses_last_bit(distinct, fmt)]).size
    is_rounded = (
        binades + has_repeats > 1
        and bits[bits > 0].sum() >= thresholds.MIN_EVIDENCE_BITS_OF_ROUNDING
    )
    return WhyWhole.ROUNDED if is_rounded else WhyWhole.UNKNOWN


def why_whole(tensor: Tensor) -> tuple[WhyWhole, Format | None]:
    """Why a tensor holds only whole numbers, and the format that may have made them so."""
    if tensor.is_literal or not tensor.element.is_float or not (sample := _sample(tensor)).size:
        return WhyWhole.INTEGERS, None
    stored = tensor.element.fmt
    for fmt in () if tensor.narrow_format else HALF_FORMATS:
        if is_exact(sample, fmt).all() and tensor.is_exact_in(fmt):
            return _why_whole(sample, fmt), fmt
    if stored and _why_whole(sample, stored) is not WhyWhole.INTEGERS:
        return WhyWhole.STORED, stored
    return WhyWhole.INTEGERS, None


def _uses_all_digits(sample: Array, fmt: Format) -> bool:
    """Whether even the smallest values use the format's last bit, as rounded measurements do."""
    fractional = np.unique(np.abs(sample[sample != np.rint(sample)]))
    if not fractional.size:
        return _why_whole(sample, fmt) is WhyWhole.ROUNDED
    smallest = fractional[
        : max(thresholds.MIN_EVIDENCE_BITS, int(fractional.size * thresholds.SMALLEST_SHARE))
    ]
    return bool(_uses_last_bit(smallest, fmt).any())


def _rounded_to(tensor: Tensor, formats: Sequence[Format], known: Format | None) -> Format | None:
    """The first of the formats that it was rounded to. It is already known exact in `known`."""
    if not tensor.element.is_float or tensor.is_literal or tensor.narrow_format or tensor.quantised:
        return None
    sample = _sample(tensor)
    for fmt in formats if sample.size else ():
        may_be = is_exact(sample, fmt).all() and _uses_all_digits(sample, fmt)
        if may_be and (fmt is known or tensor.is_exact_in(fmt)):
            return fmt
    return None


def already_rounded(
    tensors: Iterable[Tensor],
    fmt: Format | None,
    others: Sequence[Format] = (),
    is_known_exact: Callable[[Tensor], bool] = lambda tensor: False,
) -> Iterator[Finding]:
    """A finding for each format that data was rounded to: that of the cast, or one of `others`."""
    formats = [*dict.fromkeys(filter(None, [fmt, *others]))]
    rounded: dict[Format, list[Tensor]] = {}
    for tensor in tensors:
        if found := _rounded_to(tensor, formats, fmt if is_known_exact(tensor) else None):
            rounded.setdefault(found, []).append(tensor)
    for found, group in rounded.items():
        effect = (
            "the cast only looks harmless" if found is fmt else "that error is not counted here"
        )
        yield Finding(
            Id.ALREADY_ROUNDED,
            sum(tensor.count for tensor in group),
            f"Every value of {listed([tensor.name for tensor in group], 3)} is already exact"
            f" in {found.name}: it was rounded to {found.name} before it was saved, so {effect}."
            " Save it from an f32 run to see the cost.",
        )
