"""What an alteration is, how it is run, and the parts that alterations are made of."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from bf16cli.commands.match import thresholds
from bf16cli.dispatch.shadow_only_run import ShadowOnlyRun, WideOp
from bf16cli.dispatch.surveyed_run import OpRecord
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.printing import brief
from bf16cli.report.ids import Id

# A file, and a line's number in it.
Line = tuple[str | None, int | None]
# Runs the op wrongly. The number says by how much, for an alteration that has a size.
Change = Callable[[WideOp, float], Any]


@fast_dataclass(eq=False)
class Alteration:
    id: Id
    line: Line
    # The numbers of the ops that it changes, in the order in which they run.
    ops: Sequence[int]
    change: Change
    # Completes "The kernel behaves as if", given the size.
    describe: Callable[[float], str]
    is_backward: bool = False
    # Whether it has a size, which is then fitted. At size 0 it changes nothing.
    has_size: bool = False
    # Of equal fits, the one with the lowest rank is named: it says the most.
    rank: int = 0
    # Other inputs for the reference, where it is those that are altered.
    inputs: Mapping[str, Any] | None = None


class AlteredRun(ShadowOnlyRun):
    def __init__(self, ops: Sequence[OpRecord], alteration: Alteration, size: float) -> None:
        super().__init__()
        self._altered = {number: ops[number].op for number in alteration.ops}
        self._change, self._size, self._count = alteration.change, size, 0

    def apply(self, step: WideOp) -> Any:
        is_altered = self._altered.get(self._count) is step.op
        self._count += 1
        return self._change(step, self._size) if is_altered else step.run()


@fast_dataclass
class Site:
    """One op of one line, and the number of each time that it runs."""

    op: OpRecord
    numbers: list[int]

    def altered(
        self, cause: Id, change: Change, what: str, rank: int = 0, has_size: bool = False
    ) -> Alteration:
        """`what` may hold {op} for the op's name, and {size} or {factor}."""
        op = self.op
        name = f"{op.name} in the backward pass" if op.is_backward else op.name

        def describe(size: float) -> str:
            factor = "0" if is_removal(size) else changed_by(1, size)
            return what.format(op=name, size=brief(size, 3), factor=factor)

        line = op.file, op.line
        return Alteration(
            cause, line, self.numbers, change, describe, op.is_backward, has_size, rank
        )


def sites(ops: Sequence[OpRecord]) -> Iterator[Site]:
    """An op that a line runs only a few times, as in a * b * c, also comes once for each time."""
    by_site: dict[Any, list[int]] = {}
    for number, op in enumerate(ops):
        by_site.setdefault((op.file, op.line, op.is_backward, op.op), []).append(number)
    for numbers in by_site.values():
        first = ops[numbers[0]]
        yield Site(first, numbers)
        if 1 < len(numbers) <= thresholds.MAX_REPEATS_TRIED_SINGLY and not first.is_exact:
            yield from (Site(ops[number], [number]) for number in numbers)


def place_of(line: Line) -> str:
    return f"{os.path.basename(line[0] or '')}:{line[1]}"


def is_removal(size: float) -> bool:
    """Whether a relative change of this size leaves nothing, as far as a fit can tell."""
    return round(1 + size, 2) == 0


def changed_by(value: float, size: float) -> str:
    """The value after a relative change, with enough digits to show that change."""
    digits = 2 - math.floor(math.log10(abs(size) or 1))
    return brief(value * (1 + size), min(7, max(3, digits)))


def of_result(change: Callable[[Tensor, float], Tensor], index: int = 0) -> Change:
    def changed(step: WideOp, size: float) -> Any:
        returned = step.run()
        result = step.float_results(returned)[index]
        result.copy_(change(result, size))
        return returned

    return changed


def of_argument(place: int, change: Callable[[Any], Any]) -> Change:
    def changed(step: WideOp, _: float) -> Any:
        return step.run((*step.args[:place], change(step.args[place]), *step.args[place + 1 :]))

    return changed
