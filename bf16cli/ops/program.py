"""Runs a graph of steps on chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import Format
from bf16cli.formats.encoding import all_values, table_index, to_bits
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
        # A ufunc writes over an operand that nothing needs any more and that nothing may alias.
        aliased = {arg for step in self._steps if not step.is_fresh for arg in step.args}
        self._spare = {
            user: step
            for user, spent in self._spent.items()
            for step in spent
            if isinstance(user.run, np.ufunc) and step.is_fresh and step not in aliased
        }

    def run(
        self, inputs: Mapping[str, Array], shape: tuple[int, ...], start: int = 0
    ) -> list[Array]:
        """Each output, spread to `shape`. `start` is the position of the first element."""
        values: dict[Step, Array] = {}
        with np.errstate(all="ignore"):
            for step in self._steps:
                if step.run is not None:
                    args = [values[arg] for arg in step.args]
                    spare = self._spare.get(step)
                    if spare and values[spare].shape == shape:
                        args.append(values[spare])
                    values[step] = step.run(*args)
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


@dataclass(frozen=True)
class Domain:
    """Every value that some inputs can take together, and each element's place among those."""

    values: Mapping[str, Array]
    index: Step


def narrow_domain(name: str, fmt: Format) -> Domain:
    index = computed(lambda values: table_index(values, fmt), given(name, narrow=True))
    return Domain({name: all_values(fmt)}, index)


def labelled_domain(name: str, label: str, fmt: Format) -> Domain:
    """A narrow input beside one that is 0 or 1."""

    def index(values: Array, labels: Array) -> Array:
        places = to_bits(values, fmt).astype(np.int32)
        places += labels.astype(np.int32) << fmt.width
        return places.astype(np.intp)

    every = all_values(fmt)
    values = {name: np.tile(every, 2), label: np.repeat(np.array([0, 1], np.float32), every.size)}
    return Domain(values, computed(index, given(name, narrow=True), given(label, narrow=True)))


def tabulated(outputs: Sequence[Step], domains: Sequence[Domain]) -> list[Step]:
    """The same outputs, with each costly part that hangs on one domain alone looked up."""
    replaced: dict[Step, Step] = {}

    def domain_of(step: Step) -> Domain | None:
        return next((d for d in domains if step.needs and step.needs <= d.values.keys()), None)

    def lookup(step: Step, domain: Domain) -> Step:
        (table,) = Program([step]).run(domain.values, next(iter(domain.values.values())).shape)
        return computed(lambda index: table.take(index, mode="wrap"), domain.index, is_fresh=True)

    def final(step: Step) -> Step:
        if step not in replaced:
            domain = domain_of(step) if step.cost > _LOOKUP_COST else None
            replaced[step] = lookup(step, domain) if domain else step
        return replaced[step]

    for step in _in_order(outputs):
        if step.run is not None and not domain_of(step):
            replaced[step] = replace(step, args=tuple(map(final, step.args)))
    return [final(step) for step in outputs]
