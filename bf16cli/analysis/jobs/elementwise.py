"""The job of an op or expression that works element by element."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.analysis.engine import TASK
from bf16cli.analysis.jobs.job import Batch, Job, Recipe, Stream, constants
from bf16cli.analysis.measures.sums import how_many, largest
from bf16cli.errors import InputError
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.printing import brief
from bf16cli.formats.rounding import Rounding
from bf16cli.ops.compiler import Compiler, Step, given
from bf16cli.ops.program import Program, labelled_domain, narrow_domain, tabulated
from bf16cli.tensors.tensor import CHUNK, Span, Tensor, spans
from bf16cli.text import index_text

# Under this many elements, building a table costs more than it saves.
TABLE_THRESHOLD = 4 * CHUNK
# Bounds the memory that the outputs of one batch take, when there are many recipes.
_BATCH_VALUES = 32 * CHUNK

_ROLES = {"p": "a probability", "t": "a target"}


def _are_labels(values: Array) -> bool:
    return values[0] in (0, 1) and how_many(values == 0) + how_many(values == 1) == values.size


@dataclass(frozen=True)
class ElementwiseJob(Job):
    fmt: Format
    tensors: Mapping[str, Tensor]
    shape: tuple[int, ...]
    has_shape: bool
    result_shape: tuple[int, ...]
    # Inputs that must lie in [0, 1].
    unit_inputs: tuple[str, ...] = ()
    # Inputs that `f32(name)` sees as given, such as a count.
    wide_inputs: tuple[str, ...] = ()

    def tasks(self) -> list[Span]:
        return spans(0, self.result_count, TASK)

    def stream(self, recipes: Sequence[Recipe]) -> Stream:
        scalars = {name: t.values(0, 1) for name, t in self.tensors.items() if t.count == 1}
        varying = [name for name in self.tensors if name not in scalars]
        for name, values in scalars.items():
            self._check_range(name, values, 0)
        casts = list(dict.fromkeys(r.input_rounding for r in recipes if r.input_rounding))
        program, for_labels = self._programs(
            self._compile(recipes, casts, scalars), varying, len(casts)
        )
        scalars |= {f"{n}@0": self.cast(n, v, casts[0]) for n, v in scalars.items() if casts}
        size = min(CHUNK, 1 << (_BATCH_VALUES // (len(recipes) + 1)).bit_length())

        def batches(span: Span) -> Iterator[Batch]:
            for start, stop in spans(*span, size):
                arrays = {name: self.tensors[name].values(start, stop) for name in varying}
                is_labelled = for_labels and _are_labels(arrays["t"])
                for name in varying:
                    if is_labelled and name == "t":
                        arrays["t@0"] = arrays["t"].astype(np.float32, copy=False)
                        continue
                    self._check_range(name, arrays[name], start)
                    for number, rounding in enumerate(casts):
                        arrays[f"{name}@{number}"] = self.cast(name, arrays[name], rounding)
                known = arrays | scalars
                inputs = {name: known[name] for name in self.tensors}
                rounded = {name: known[f"{name}@0"] for name in self.tensors if casts}
                outputs = (for_labels if for_labels and is_labelled else program).run(
                    arrays, (stop - start,), start
                )
                yield Batch(start, (start, stop), inputs, rounded, outputs)

        return batches

    def _compile(
        self, recipes: Sequence[Recipe], casts: list[Rounding], scalars: Mapping[str, Array]
    ) -> list[Step]:
        def input_step(name: str, rounding: Rounding | None) -> Step:
            if name in scalars:
                return Step(
                    constant=self.cast(name, scalars[name], rounding), narrow=bool(rounding)
                )
            return given(f"{name}@{casts.index(rounding)}" if rounding else name, bool(rounding))

        compilers: dict[Recipe, Compiler] = {}
        outputs = []
        for recipe in recipes:
            # Recipes that differ only in what they ask for share their steps.
            key = replace(recipe, root=recipes[0].root, stored=True)
            if key not in compilers:
                scope = {name: input_step(name, recipe.input_rounding) for name in self.tensors}
                wide = {name: input_step(name, None) for name in self.wide_inputs}
                scope = constants(recipe, math.prod(self.shape)) | scope
                compilers[key] = Compiler(recipe.policy, scope, wide)
            outputs.append(recipe.compile(compilers[key]))
        return outputs

    def _programs(
        self, outputs: list[Step], varying: list[str], casts: int
    ) -> tuple[Program, Program | None]:
        """The program, and a quicker one for a loss's chunks whose targets are all 0 or 1."""
        if self.result_count <= TABLE_THRESHOLD:
            return Program(outputs), None
        domains = [narrow_domain(f"{name}@{n}", self.fmt) for name in varying for n in range(casts)]
        program = Program(tabulated(outputs, domains))
        if not self.unit_inputs or casts != 1 or varying[1:2] != ["t"]:
            return program, None
        labelled = labelled_domain(f"{varying[0]}@0", "t@0", self.fmt)
        return program, Program(tabulated(outputs, [labelled, *domains]))

    def _check_range(self, name: str, values: Array, start: int) -> None:
        if name not in self.unit_inputs or (largest(values) <= 1 and values.min() >= 0):
            return
        position = int(np.argmin((values >= 0) & (values <= 1)))
        value, tensor = float(values[position]), self.tensors[name]
        where = f" at index {index_text(self.index(start + position))}" if tensor.count > 1 else ""
        if math.isnan(value):
            advice = "The NaN arose before the loss; look at the step that made it."
        elif name == "p":
            advice = "If these are logits, use bce_with_logits."
        elif value == -1:
            advice = "Map labels of -1 and +1 to 0 and 1."
        else:
            advice = "The predictions come first, then the targets."
        source = "The input" if tensor.is_literal else tensor.label
        raise InputError(
            f"{source} holds {brief(value)}{where}, but {_ROLES[name]} must be in [0, 1]. {advice}"
        )
