"""The sample of an output on which a diagnosis tries its suspects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bf16cli.engine.job import Ending, Recipe
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import same_values, steps_between
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.ops.expression import walk


@dataclass(frozen=True)
class Scene:
    """A sample of the elements, on which any recipe can be run."""

    fmt: Format
    rounding: Rounding
    got: Array
    expected: Array
    exact: Array
    failing: Array
    # These two are None where no op is known.
    problem: Any = None
    run: Any = None

    @property
    def judged(self) -> Array:
        return np.ones(self.got.size, bool)

    @cached_property
    def wrong(self) -> Array:
        wrong: Array = self.judged & ~same_values(self.got, self.expected)
        return wrong

    @cached_property
    def far(self) -> Array:
        far: Array = self.judged & self.is_far(self.got)
        return far

    def is_far(self, values: Array) -> Array:
        """More than one step from the expected value."""
        far = ~same_values(values, self.expected)
        far[far] = steps_between(values[far], self.expected[far], self.fmt) > 1
        return far

    def stored(self, values: Array, rounding: Rounding | None = None) -> Array:
        return round_array(values, self.fmt, rounding or self.sound_rounding)

    @property
    def sound_rounding(self) -> Rounding:
        return NEAREST if self.rounding.is_random else self.rounding

    @property
    def fused(self) -> Recipe:
        fused: Recipe = self.problem.fused
        return fused

    @property
    def forms(self) -> list[Recipe]:
        """The usual formula and its textbook variants, in f32."""
        textbook = self.problem.call.forms.textbook
        return [self.fused, *map(self.problem.written_as, textbook)]

    @cached_property
    def before_the_store(self) -> list[tuple[Array, Array]]:
        """What a sound kernel may hold just before it rounds, and what it then stores.

        The exact value as an f32 comes first; the others follow only if they differ from it.
        """
        exact = self.exact
        held = [exact.astype(np.float32)]
        for values in (
            exact,
            *([self.run(replace(self.fused, ending=Ending.RAW))] if self.problem else []),
        ):
            if not np.array_equal(values, held[0], equal_nan=True):
                held.append(values)
        return [(values, self.stored(values)) for values in held]


def stores_midway(recipe: Recipe) -> bool:
    return any(node.function == "store" for node in walk(recipe.root))
