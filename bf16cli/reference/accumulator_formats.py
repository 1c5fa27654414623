"""The formats in which a kernel may keep a sum instead of f32, and the cause that each is."""

from collections.abc import Set

from bf16cli.formats.elements import BF16, F16, Format, ieee_like
from bf16cli.report.ids import Id

ACCUMULATOR_IDS: dict[Format, Id] = {BF16: Id.BF16_ACCUMULATOR, F16: Id.F16_ACCUMULATOR}
# Those of 9 to 16 bits, other than f16's 11. Their cause is `short-accumulator`.
SHORT_FORMATS = tuple(ieee_like(f"e8m{bits}", 8, bits) for bits in (8, 9, 11, 12, 13, 14, 15))


def accumulators_with(ids: Set[Id]) -> list[tuple[Format, Id]]:
    """The formats whose cause is one of these, each with that cause."""
    every = [*ACCUMULATOR_IDS.items(), *((fmt, Id.SHORT_ACCUMULATOR) for fmt in SHORT_FORMATS)]
    return [(fmt, cause) for fmt, cause in every if cause in ids]
