"""The sample of an output on which a diagnosis tries its suspects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bf16cli.analysis.jobs.job import Recipe
from bf16cli.analysis.jobs.problem import Problem
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.encoding import same_values, steps_between
from bf16cli.formats.rounding import NEAREST, Rounding
from bf16cli.ops.expression import walk
from bf16cli.ops.records import Compute


@dataclass(frozen=True)
class Scene:
    """A sample of the elements, on which any recipe can be run."""

    problem: Problem
    run: Callable[[Recipe], Array]
    got: Array
    expected: Array
    # The elements that count, and those that fail the gate.
    judged: Array
    failing: Array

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
        far[far] = steps_between(values[far], self.expected[far], self.problem.fmt) > 1
        return far

    def stored(self, values: Array, rounding: Rounding | None = None) -> Array:
        return round_array(values, self.problem.fmt, rounding or self.sound_rounding)

    @property
    def sound_rounding(self) -> Rounding:
        return NEAREST if self.problem.rounding.is_random else self.problem.rounding

    @property
    def fused(self) -> Recipe:
        return self.problem.recipe(Compute.FUSED)

    @property
    def forms(self) -> list[Recipe]:
        """The usual formula and its textbook variants, in f32."""
        textbook = self.problem.call.forms.textbook if self.problem.call else ()
        return [self.fused, *map(self.fused.written_as, textbook)]

    @cached_property
    def before_the_store(self) -> list[tuple[Array, Array]]:
        """What a sound kernel may hold just before it rounds, and what it then stores.

        The exact value as an f32 comes first; the others follow only if they differ from it.
        """
        exact = self.run(self.problem.exact)
        held = [exact.astype(np.float32)]
        for values in (exact, self.run(replace(self.fused, stored=False))):
            if not np.array_equal(values, held[0], equal_nan=True):
                held.append(values)
        return [(values, self.stored(values)) for values in held]


def stores_midway(recipe: Recipe) -> bool:
    return any(node.function == "store" for node in walk(recipe.root))
