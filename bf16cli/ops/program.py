"""Runs a graph of steps on chunks."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import all_values, table_index, to_bits
from bf16cli.ops.compiler import Step, computed, given

_LOOKUP_COST = 4


# Gives the value of a step that totals a row, from the values of its operand.
Totaller = Callable[[Step, Array], Array]


def in_order(outputs: Sequence[Step], leaves: Container[Step] = ()) -> list[Step]:
    """Each step once, after its operands. Those of `leaves` are left out."""
    order: dict[Step, None] = {}
    pending = [(step, False) for step in reversed(outputs)]
    while pending:
        step, is_ready = pending.pop()
        if is_ready:
            order[step] = None
        elif step not in order and step not in leaves:
            pending += [(step, True), *((arg, False) for arg in reversed(step.args))]
    return list(order)


class Program:
    """Computes `outputs`, and frees each temporary after its last use, so that it stays cached."""

    def __init__(self, outputs: Sequence[Step], known: Container[Step] = ()) -> None:
        """The values of the `known` steps will be given to `run`."""
        self._outputs = outputs
        self._steps = in_order(outputs, known)
        last_user = {arg: step for step in self._steps for arg in step.args}
        self._spent: dict[Step, list[Step]] = {step: [] for step in self._steps}
        for step, user in last_user.items():
            if step not in outputs and step not in known:
                self._spent[user].append(step)
        # A ufunc writes over an operand that nothing needs any more and that nothing may alias.
        aliased = {arg for step in self._steps if not step.is_fresh for arg in step.args}
        self._spare = {
            user: step
            for user, spent in self._spent.items()
            for step in spent
            if isinstance(user.run, np.ufunc) and step.is_fresh and step not in aliased
        }

    def run(
        self,
        inputs: Mapping[str, Array],
        shape: tuple[int, ...],
        known: Mapping[Step, Array] | None = None,
        totaller: Totaller | None = None,
    ) -> list[Array]:
        """Each output, broadcast to `shape` unless it has one value for each row."""
        values = dict(known or {})
        for step in self._steps:
            if step.total and totaller:
                values[step] = totaller(step, expanded(values[step.args[0]], shape))
            elif step.run is not None:
                args = [values[arg] for arg in step.args]
                spare = self._spare.get(step)
                if spare and values[spare].shape == shape:
                    args.append(values[spare])
                values[step] = step.run(*args)
            else:
                values[step] = inputs[str(step.name)] if step.constant is None else step.constant
            for spent in self._spent[step]:
                del values[spent]
        return [values[s] if s.per_row else expanded(values[s], shape) for s in self._outputs]


def expanded(values: Array, shape: tuple[int, ...]) -> Array:
    return values if values.shape == shape else np.broadcast_to(values, shape).copy()


@fast_dataclass
class TableKey:
    """Every value that some inputs can take together, and each element's place among those."""

    values: Mapping[str, Array]
    index: Step


def narrow_key(name: str, fmt: Format) -> TableKey:
    index = computed(lambda values: table_index(values, fmt), given(name, narrow=True))
    return TableKey({name: all_values(fmt)}, index)


def labelled_key(name: str, label: str, fmt: Format) -> TableKey:
    """A narrow input beside one that is 0 or 1."""

    def index(values: Array, labels: Array) -> Array:
        places = to_bits(values, fmt).astype(np.int32)
        places += labels.astype(np.int32) << fmt.width
        return places.astype(np.intp)

    every = all_values(fmt)
    values = {name: np.tile(every, 2), label: np.repeat(np.array([0, 1], np.float32), every.size)}
    return TableKey(values, computed(index, given(name, narrow=True), given(label, narrow=True)))


def tabulated(outputs: Sequence[Step], keys: Sequence[TableKey]) -> list[Step]:
    """The same outputs, but a costly part that depends on only one key is looked up in a table."""
    replaced: dict[Step, Step] = {}

    def key_of(step: Step) -> TableKey | None:
        return next((k for k in keys if step.needs and step.needs <= k.values.keys()), None)

    def lookup(step: Step, key: TableKey) -> Step:
        (table,) = Program([step]).run(key.values, next(iter(key.values.values())).shape)
        return computed(lambda index: table.take(index, mode="wrap"), key.index, is_fresh=True)

    def final(step: Step) -> Step:
        if step not in replaced:
            key = key_of(step) if step.cost > _LOOKUP_COST else None
            replaced[step] = lookup(step, key) if key else step
        return replaced[step]

    for step in in_order(outputs):
        if step.args and not key_of(step):
            replaced[step] = replace(step, args=tuple(map(final, step.args)))
    return [final(step) for step in outputs]
