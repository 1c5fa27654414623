"""Runs a graph of steps on chunks."""

from collections.abc import Mapping, Sequence

import numpy as np

from bf16cli.floats.arrays import Array
from bf16cli.floats.encoding import all_values, table_index
from bf16cli.floats.formats import Format
from bf16cli.ops.compiler import POSITION, Step, computed, given

_LOOKUP_COST = 4


def _in_order(outputs: Sequence[Step]) -> list[Step]:
    order: dict[Step, None] = {}
    pending = [(step, False) for step in reversed(outputs)]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            order[step] = None
        elif step not in order:
            pending += [(step, True), *((arg, False) for arg in reversed(step.args))]
    return list(order)


class Program:
    """Computes `outputs`, and frees each temporary after its last use, so that it stays cached."""

    def __init__(self, outputs: Sequence[Step]) -> None:
        self._outputs = outputs
        self._steps = _in_order(outputs)
        last_user = {arg: step for step in self._steps for arg in step.args}
        self._spent: dict[Step, list[Step]] = {step: [] for step in self._steps}
        for step, user in last_user.items():
            if step not in outputs:
                self._spent[user].append(step)

    def run(
        self, inputs: Mapping[str, Array], shape: tuple[int, ...], start: int = 0
    ) -> list[Array]:
        """Each output, spread to `shape`. `start` is the position of the first element."""
        values: dict[Step, Array] = {}
        with np.errstate(all="ignore"):
            for step in self._steps:
                if step.run is not None:
                    values[step] = step.run(*[values[arg] for arg in step.args])
                    for spent in self._spent[step]:
                        del values[spent]
                elif step.constant is not None:
                    values[step] = step.constant
                elif step.name == POSITION:
                    values[step] = np.broadcast_to(start, shape)
                else:
                    values[step] = inputs[str(step.name)]
        results = (values[step] for step in self._outputs)
        return [v if v.shape == shape else np.broadcast_to(v, shape).copy() for v in results]


def tabulated(outputs: Sequence[Step], narrow_names: Sequence[str], fmt: Format) -> list[Step]:
    """The same outputs, with each costly part that hangs on one narrow input looked up."""
    domain = all_values(fmt)
    indexes = {
        name: computed(lambda values: table_index(values, fmt), given(name, narrow=True))
        for name in narrow_names
    }

    def is_single(step: Step) -> bool:
        return len(step.needs) == 1 and step.needs <= indexes.keys()

    def lookup(step: Step) -> Step:
        (name,) = step.needs
        (table,) = Program([step]).run({name: domain}, domain.shape)
        return computed(lambda index: table.take(index, mode="wrap"), indexes[name])

    replaced: dict[Step, Step] = {}

    def final(step: Step) -> Step:
        if step not in replaced:
            replaced[step] = lookup(step) if is_single(step) and step.cost > _LOOKUP_COST else step
        return replaced[step]

    for step in _in_order(outputs):
        if step.run is not None and not is_single(step):
            replaced[step] = computed(step.run, *map(final, step.args))
    return [final(step) for step in outputs]
