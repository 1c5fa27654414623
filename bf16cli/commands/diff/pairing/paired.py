"""The outputs of the two sides, put side by side."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recorded import Output

# Picks from an output's values those that are compared, as a matrix.
Selection = Callable[[np.ndarray], np.ndarray]


def selected(output: Output, select: Selection) -> Output:
    real = select(output.real)
    judged = real if output.judged is output.real else select(output.judged)
    return replace(output, real=real, wide=select(output.wide), judged=judged)


class Pair(NamedTuple):
    """The values of two outputs that should be equal, row by row."""

    calls: Sides[int]
    # The whole outputs.
    outputs: Sides[Output]
    # None if their shapes do not fit.
    rows: Sides[Output] | None
    is_permuted: bool = False
    # The rows as they were, if some of their values have been scaled.
    unscaled: Sides[Output] | None = None
    # Whether the sides ban the same values with different numbers, which were taken as equal.
    has_other_bans: bool = False


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    # For each call, the share of its input that the other side has too. The rest may be padding.
    shares: Sides[dict[int, float]] = field(default_factory=lambda: Sides({}, {}))
    # For each call's output, how many of its values are in a pair or are masked as padding.
    compared: dict[Output, int] = field(default_factory=dict)
    masked: dict[Output, int] = field(default_factory=dict)
    # How the inputs differ, as a sentence. It is an error unless the outputs agree even so.
    conflict: str | None = None
    # Whether one side has other tokens before those that both have, and no mask hides them.
    is_shifted: bool = False
    # After how many tokens the two sides went on with different ones.
    parted_after: int | None = None
    # The same, where no near tie between the two tokens explains it.
    parted_clearly_after: int | None = None
    # How many of A's tokens, other than padding, B is not given.
    tokens_only_in_a: int = 0
