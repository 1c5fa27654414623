"""Alterations that put another op in one's place, or none."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import add, not_
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.match.alterations.base import (
    Alteration,
    Change,
    Site,
    of_argument,
    of_result,
    sites,
)
from bf16cli.dispatch.private import argument_names
from bf16cli.dispatch.shadow_only_run import WideOp
from bf16cli.dispatch.surveyed_run import OpRecord, TensorShape
from bf16cli.report.ids import Id

_SIGNS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_NEAR_COMPARISONS = {"lt": "le", "le": "lt", "gt": "ge", "ge": "gt"}
_FLAGS = ("align_corners", "count_include_pad", "ceil_mode")
_NORMS = ("native_layer_norm", "native_group_norm")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "the erf form of GELU": torch.nn.functional.gelu,
    "the tanh form of GELU": partial(torch.nn.functional.gelu, approximate="tanh"),
    "x * sigmoid(1.702 * x)": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": torch.nn.functional.silu,
    "ReLU": torch.relu,
}
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "truncated": torch.trunc,
    "rounded down": torch.floor,
    "added 0.5 and truncated": lambda x: torch.trunc(x + 0.5),
}


def other_ops(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    forward = [site for site in sites(ops) if not site.op.is_backward]
    for kind in (_other_functions, _off_by_one, _other_divisors):
        for site in forward:
            yield from kind(site)
    for site in sites(ops):
        yield from _other_flags(site)
    for site in sites(ops):
        yield from _left_out(site)


def near_ops(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    """Those whose effect can hide in the noise, and is not that of a factor on one op."""
    for site in (site for site in sites(ops) if not site.op.is_backward):
        if site.op.name == "gelu":
            is_tanh = site.op.kwargs.get("approximate") == "tanh"
            yield _as_activation(site, f"the {'erf' if is_tanh else 'tanh'} form of GELU")
        if site.op.name in _NORMS:
            yield from _other_divisors(site)


def _instead(function: Callable[[Tensor], Tensor]) -> Change:
    def changed(step: WideOp, _: float) -> Tensor:
        result = function(step.args[0])
        return step.written[0].copy_(result) if step.written else result

    return changed


def _as_activation(site: Site, name: str) -> Alteration:
    return site.altered(Id.OTHER_OP, _instead(_ACTIVATIONS[name]), f"{{op}} were {name}")


def _other_functions(site: Site) -> Iterator[Alteration]:
    if site.op.name in ("gelu", "silu", "relu"):
        yield from (_as_activation(site, name) for name in _ACTIVATIONS)
    if site.op.name == "round":
        for name, function in _ROUNDINGS.items():
            what = f"it {name} where the reference rounds"
            yield site.altered(Id.OTHER_OP, _instead(function), what)


def _off_by_one(site: Site) -> Iterator[Alteration]:
    op = site.op
    if other := _NEAR_COMPARISONS.get(op.name):
        compare, what = getattr(torch.ops.aten, other), f"{_SIGNS[op.name]} were {_SIGNS[other]}"
        yield site.altered(Id.OTHER_OP, lambda step, _: compare(*step.args), what)
    is_of_indexes = op.name in (*_SIGNS, "add", "sub") and not op.result_shapes
    for shift in (-1, 1):
        if is_of_indexes and type(op.args[1]) is int:
            what = f"{op.args[1]} were {op.args[1] + shift}"
            yield site.altered(Id.WRONG_PARAMETER, of_argument(1, partial(add, shift)), what)
        if op.name in ("tril", "triu"):
            what = f"the diagonal of {{op}} were moved by {shift}"
            yield site.altered(Id.CAUSAL_OFF_BY_ONE, partial(_with_moved_diagonal, shift), what)


def _with_moved_diagonal(shift: int, step: WideOp, _: float) -> Any:
    matrix, *diagonal = step.args
    return step.run((matrix, sum(diagonal) + shift))


def _other_divisors(site: Site) -> Iterator[Alteration]:
    op = site.op
    if op.name == "mean":
        terms = math.prod(op.args[0].shape) // max(1, math.prod(op.result_shapes[0]))
        if terms > 1:
            change = of_result(lambda result, _: result * terms / (terms - 1))
            yield site.altered(Id.UNBIASED_VARIANCE, change, "{op} divided by n - 1")
    if op.name in ("var", "var_mean", "std"):
        other = {"correction": 0 if op.kwargs.get("correction", 1) else 1}
        what = "{op} divided by n - 1" if other["correction"] else "{op} divided by n"
        yield site.altered(
            Id.UNBIASED_VARIANCE, lambda step, _: step.run(kwargs=step.kwargs | other), what
        )
    if op.name in _NORMS:
        yield site.altered(Id.UNBIASED_VARIANCE, _unbiased_norm, "the variance divided by n - 1")


def _unbiased_norm(step: WideOp, _: float) -> Any:
    """A factor on the variance is the same as one on the weight and one on eps."""
    named = dict(zip(argument_names(step.op), step.args, strict=True))
    x = named["input"]
    shape = named.get("normalized_shape") or [named["C"]]
    terms = math.prod(shape) * named.get("HxW", 1) // named.get("group", 1)
    weight = x.new_ones(shape) if named["weight"] is None else named["weight"]
    factor = math.sqrt(1 - 1 / terms)
    named["weight"], named["eps"] = weight * factor, named["eps"] * factor**2
    output, mean, reciprocal_deviation = step.run(tuple(named.values()))
    # The backward pass reads the last result.
    return output, mean, reciprocal_deviation * factor


def _other_flags(site: Site) -> Iterator[Alteration]:
    named = zip(argument_names(site.op.op), site.op.args, strict=False)
    for place, (name, value) in enumerate(named):
        if name == "padding_idx" and value >= 0:
            change = of_argument(place, lambda _: -1)
            yield site.altered(Id.WRONG_PARAMETER, change, "there were no padding_idx")
        if name in _FLAGS:
            what = f"{name} were {not value}"
            yield site.altered(Id.WRONG_PARAMETER, of_argument(place, not_), what)


def _left_out(site: Site) -> Iterator[Alteration]:
    """An operand of the result's shape is passed on in its place."""
    op = site.op
    if not op.result_shapes or op.name in ("to_copy", "clone", "copy") or op.name.endswith("_like"):
        return
    for place, operand in enumerate(op.args[: 2 if op.name in ("add", "mul") else 1]):
        if operand != TensorShape(op.result_shapes[0], is_float=True):
            continue
        change = partial(_passed_on, place)
        if not op.is_backward or op.name.endswith("_backward"):
            yield site.altered(Id.MISSING_STEP, change, "{op} were left out")
        elif op.name == "add":
            # A factor of 0 on the op that made the term says more, where that fits too.
            lost = site.altered(Id.MISSING_STEP, change, "a term of a gradient were lost", rank=4)
            # The second operand is this line's term. The first came from lines that are not known.
            yield lost if place == 0 else replace(lost, line=(None, None))


def _passed_on(place: int, step: WideOp, _: float) -> Any:
    return step.written[0] if step.written else step.args[place].clone()
