"""Alterations that round an input, an op's operands or its result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.match.alterations.base import Alteration, of_result, sites
from bf16cli.dispatch import op_kinds
from bf16cli.dispatch.shadow_only_run import WideOp
from bf16cli.dispatch.surveyed_run import OpRecord
from bf16cli.dispatch.values import NARROW
from bf16cli.report.ids import Id
from bf16cli.text import joined

_Rounding = Callable[[Tensor], Tensor]


def _to_bits(bits: int, to_integer: _Rounding, values: Tensor) -> Tensor:
    """With that many significant bits, and no end to the range."""
    fraction, exponent = torch.frexp(values)
    return torch.ldexp(to_integer(fraction * 2**bits), exponent - bits)


def _through(dtype: Any, values: Tensor) -> Tensor:
    return values.to(dtype).to(values.dtype)


_OF_RESULTS: dict[str, _Rounding] = {
    **{name: partial(_through, dtype) for dtype, name in NARROW.items()},
    "fp8": partial(_to_bits, 4, torch.round),
}
_OF_FACTORS: list[tuple[Id, str, _Rounding]] = [
    (Id.TF32_INPUTS, "cut to TF32", partial(_to_bits, 11, torch.trunc)),
    (Id.TF32_INPUTS, "rounded to TF32", partial(_to_bits, 11, torch.round)),
    (Id.BF16_INPUTS, "rounded to bf16", _OF_RESULTS["bf16"]),
]


def cast_inputs(inputs: Mapping[str, Any]) -> Iterator[Alteration]:
    """The kernel casts one f32 input to 16 bits, or all of them."""
    wide = tuple(n for n, x in inputs.items() if isinstance(x, Tensor) and x.dtype is torch.float32)
    for names in filter(None, dict.fromkeys([*((name,) for name in wide), wide])):
        yield from (_with_cast(inputs, names, dtype) for dtype in NARROW)


def _with_cast(inputs: Mapping[str, Any], names: Sequence[str], dtype: Any) -> Alteration:
    cast = {
        name: _through(dtype, x.detach()).requires_grad_(x.requires_grad) if name in names else x
        for name, x in inputs.items()
    }
    what = f"{joined(names)} were cast to {NARROW[dtype]} first"
    return Alteration(
        Id.CAST_INPUTS, (None, None), [], lambda step, _: step.run(), lambda _: what, inputs=cast
    )


def rounded_steps(ops: Sequence[OpRecord]) -> Iterator[Alteration]:
    for site in sites(ops):
        op = site.op
        is_cast = op.name == "to_copy" and not op.is_backward
        if not op.result_shapes or (op.is_exact and not is_cast):
            continue
        for name, rounding in _OF_RESULTS.items():
            change = of_result(partial(_whatever_the_size, rounding))
            what = f"the result of {{op}} were rounded to {name}"
            yield site.altered(Id.ROUNDED_STEP, change, what)
        if op.name in op_kinds.MATMULS or op.name == "convolution":
            for cause, how, rounding in _OF_FACTORS:
                what = f"the operands of {{op}} were {how}"
                yield site.altered(cause, partial(_with_rounded_factors, rounding), what)


def _whatever_the_size(rounding: _Rounding, values: Tensor, _: float) -> Tensor:
    return rounding(values)


def _with_rounded_factors(rounding: _Rounding, step: WideOp, _: float) -> Any:
    first = op_kinds.MATMULS.get(step.name, 0)
    both = map(rounding, step.args[first : first + 2])
    return step.run((*step.args[:first], *both, *step.args[first + 2 :]))
