"""Alterations that have a size: another constant, a factor or an offset."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.alterations.base import Alteration, Line, changed_by, of_result, sites
from bf16cli.dispatch.shadow_only_run import WideOp
from bf16cli.dispatch.surveyed_run import OpRecord, TensorShape
from bf16cli.formats.printing import brief
from bf16cli.report.ids import Id

_EXPONENTIALS = ("exp", "sigmoid", "tanh", "softmax", "safe_softmax", "log_softmax", "logsumexp")


def constants(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    """Each number of each line, and then each that several lines share, such as a temperature."""
    uses = _uses_of_constants(ops)
    for value, by_line in uses.items():
        yield from (_of_constant(value, {line: numbers}) for line, numbers in by_line.items())
    yield from (_of_constant(value, by_line) for value, by_line in uses.items() if len(by_line) > 1)


def rounded_constants(ops: Sequence[OpRecord], narrow: Any) -> Iterator[tuple[Alteration, float]]:
    """Each constant that the 16-bit format does not hold, and the size of its rounding."""
    for value, by_line in _uses_of_constants(ops).items():
        if size := float(torch.tensor(value, dtype=narrow, device="cpu")) / value - 1:
            yield from ((_of_constant(value, dict([use])), size) for use in by_line.items())


def _uses_of_constants(ops: Sequence[OpRecord]) -> dict[float, dict[Line, list[int]]]:
    """The ops that use each one, in the forward pass and in the backward pass of those."""
    uses: dict[float, dict[Line, list[int]]] = {}
    for number, op in enumerate(ops):
        for value in _constants_of(op):
            if not op.is_backward or (op.file, op.line) in uses.get(value, ()):
                uses.setdefault(value, {}).setdefault((op.file, op.line), []).append(number)
    return uses


def _of_constant(value: float, by_line: Mapping[Line, list[int]]) -> Alteration:
    def describe(size: float) -> str:
        where = f" in {len(by_line)} lines, the first" if len(by_line) > 1 else ""
        return f"{brief(value, 7)} were {changed_by(value, size)}{where}"

    line, numbers = next(iter(by_line)), list(chain(*by_line.values()))
    change = partial(_with_constant, value)
    return Alteration(Id.WRONG_PARAMETER, line, numbers, change, describe, has_size=True, rank=1)


def _constants_of(op: OpRecord) -> set[float]:
    if op.name == "pow" and isinstance(op.args[0], TensorShape):
        return set()  # No power near 2 exists of a negative number.
    is_arithmetic = op.name in ("mul", "div", "add", "sub", "rsub") and bool(op.result_shapes)
    kinds = (float, int) if is_arithmetic else (float,)
    values = (each for each in (*op.args, *op.kwargs.values()) if type(each) in kinds)
    return {value for value in values if 0 < abs(value) < thresholds.SMALLEST_MASK}


def _with_constant(value: float, step: WideOp, size: float) -> Any:
    def changed(each: Any) -> Any:
        return value * (1 + size) if type(each) in (float, int) and each == value else each

    keywords = {name: changed(each) for name, each in step.kwargs.items()}
    return step.run(tuple(map(changed, step.args)), keywords)


def factors(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    """A factor on each op's result or argument, or an offset where a sum or a cast may hide one."""
    for site in sites(ops):
        op = site.op
        only_moves = op.is_exact and op.name not in ("neg", "clamp", "amax")
        for index in range(0 if only_moves else len(op.result_shapes)):
            change = of_result(lambda result, size: result * (1 + size), index)
            what = "the result of {op} were multiplied by {factor}"
            yield site.altered(Id.SCALE_FACTOR, change, what, rank=2, has_size=True)
        if op.is_backward:
            continue
        if op.name in ("add", "sub", "to_copy") and op.result_shapes:
            target = "what is cast" if op.name == "to_copy" else "the result of {op}"
            change = of_result(lambda result, size: result + size)
            yield site.altered(
                Id.WRONG_PARAMETER, change, "{size} were added to " + target, rank=3, has_size=True
            )
        if op.name in _EXPONENTIALS:
            what = "the argument of {op} were multiplied by {factor}"
            yield site.altered(Id.SCALE_FACTOR, _with_scaled_argument, what, rank=3, has_size=True)


def _with_scaled_argument(step: WideOp, size: float) -> Any:
    return step.run((step.args[0] * (1 + size), *step.args[1:]))
