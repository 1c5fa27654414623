"""Binds a matmul or an attention to its inputs and options."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.elements import IntegerFormat
from bf16cli.ops.contractions import MATMUL, OPTIONS
from bf16cli.ops.op import Compute, Op
from bf16cli.options.call import OPTIONS_OF_OPS, CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.computation import Computation
from bf16cli.reference.contraction_computation import AttentionComputation, MatmulComputation
from bf16cli.reference.method import Method
from bf16cli.session import Session
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, joined


def _refuse_other_options(op: Op, settings: CallSettings) -> None:
    for name in settings.given:
        if name in OPTIONS_OF_OPS - {*OPTIONS[op.name], "accumulate"}:
            takes = joined([f"`{option}`" for option in OPTIONS[op.name]])
            raise InputError(f"{op.name} takes no `{name}`. Its options are {takes}.")


def _check_mask(mask: Tensor, session: Session[CallSettings]) -> None:
    is_binary = all(np.isin(part, (0, 1)).all() for part in mask.chunks())
    if mask.element.is_integer and not is_binary:
        raise InputError(
            f"{mask.label} holds integers other than 0 and 1. A mask is bool, or floats to add."
        )
    if is_binary and not mask.element.is_integer and any(part.any() for part in mask.chunks()):
        session.reporter.note(
            f"{mask.label} holds floats, so its 0 and 1 are added to the scores, as in PyTorch."
            " To hide keys, give bools or -inf."
        )


def bind_contraction(
    op: Op, inputs: Sequence[Data], method: Method, session: Session[CallSettings], is_checked: bool
) -> Computation:
    settings = session.settings
    _refuse_other_options(op, settings)
    names = [i.name for i in op.inputs]
    if len(inputs) != len(names):
        takes = f"{counted(len(names), 'input')} ({', '.join(names)})"
        raise InputError(f"{op.name} takes {takes}, but got {len(inputs)}.")
    if isinstance(session.fmt, IntegerFormat):
        raise InputError(f"{op.name} gives floats here, and not {session.fmt.name}.")
    if is_checked and (method.compute is not Compute.IDEAL or settings.accumulate):
        raise InputError(
            f"The order of {op.name}'s sums is the kernel's own, so no way to compute it"
            " can be expected bit for bit. Drop `compute` and `accumulate`."
        )
    data = dict(zip(names, inputs, strict=True)) | settings.inputs
    tensors = {name: session.tensor(name, value) for name, value in data.items()}
    if op is MATMUL:
        return MatmulComputation(
            op=op, inputs=tensors, method=method, transposes_b=settings.transpose_b
        )
    if "mask" in tensors:
        _check_mask(tensors["mask"], session)
    return AttentionComputation(
        op=op,
        inputs=tensors,
        method=replace(method, uncast=("mask",)),
        scale=settings.scale,
        is_causal=settings.causal,
    )
