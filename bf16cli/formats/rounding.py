"""The rounding modes, each one predicate that serves scalars and arrays alike."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import Any

from bf16cli.fast_dataclass import fast_dataclass


class Mode(StrEnum):
    NEAREST_EVEN = "nearest-even"
    NEAREST_AWAY = "nearest-away"
    TRUNCATE = "truncate"
    UP = "up"
    DOWN = "down"
    STOCHASTIC = "stochastic"


@fast_dataclass
class Rounding:
    mode: Mode = Mode.NEAREST_EVEN
    seed: int = 0
    ftz: bool = False
    via_f32: bool = False
    # Whatever lies past the largest finite value becomes that value, an infinity too.
    saturate: bool = False

    @property
    def is_random(self) -> bool:
        return self.mode is Mode.STOCHASTIC

    @property
    def is_nearest(self) -> bool:
        return self.mode in (Mode.NEAREST_EVEN, Mode.NEAREST_AWAY)

    def for_inputs(self) -> "Rounding":
        """An op's inputs are cast to nearest-even, whatever mode its results take."""
        return replace(self, mode=Mode.NEAREST_EVEN, seed=0)


NEAREST = Rounding()

# Whether to round away from zero. `rest` is the dropped part, in [0, 1) of one ULP, `odd` is of
# the kept part, and `draw` is uniform in [0, 1). The operators are those that arrays have too.
STEPS_AWAY: dict[Mode, Callable[[Any, Any, Any, Any], Any]] = {
    Mode.NEAREST_EVEN: lambda rest, odd, negative, draw: (rest > 0.5) | ((rest == 0.5) & odd),
    Mode.NEAREST_AWAY: lambda rest, odd, negative, draw: rest >= 0.5,
    Mode.TRUNCATE: lambda rest, odd, negative, draw: rest < 0,
    Mode.UP: lambda rest, odd, negative, draw: (rest > 0) & (negative ^ True),
    Mode.DOWN: lambda rest, odd, negative, draw: (rest > 0) & negative,
    Mode.STOCHASTIC: lambda rest, odd, negative, draw: rest > draw,
}


def overflows_outward(rounding: Rounding, negative: Any, is_infinite: Any = False) -> Any:
    """Whether a value past the range becomes inf or NaN, and not the largest finite value."""
    # It does if the mode would round most of a ULP away from zero.
    is_outward = STEPS_AWAY[rounding.mode](0.75, False, negative, 0.0) | is_infinite
    return is_outward & (not rounding.saturate)


_MASK = (1 << 64) - 1
_GOLDEN_GAMMA = 0x9E3779B97F4A7C15


def _scramble(word: Any) -> Any:
    """The finalizer of SplitMix64 (Steele, Lea and Flood, 2014)."""
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _MASK
    return word ^ word >> 31


def uniform_draw(seed: int, stream: int, position: Any) -> Any:
    """A number in [0, 1) for an int or uint64 array of positions.

    It has no state, so chunk size and thread count cannot change it.
    """
    key = _scramble((_scramble((seed + _GOLDEN_GAMMA) & _MASK) + stream) & _MASK)
    return (_scramble((position * _GOLDEN_GAMMA + key) & _MASK) >> 11) * 2.0**-53
