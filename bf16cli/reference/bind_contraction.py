"""From the name, inputs and options of a matmul or an attention to the contraction."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.formats.elements import IntegerFormat
from bf16cli.ops.contractions import MATMUL, OPTIONS
from bf16cli.ops.op import Op
from bf16cli.options.call import OPTIONS_OF_OPS, CallSettings
from bf16cli.options.keywords import Data
from bf16cli.reference.attention import bind_attention
from bf16cli.reference.blocked import Contraction
from bf16cli.reference.matmul import bind_matmul
from bf16cli.session import Session
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, joined


def _refuse_other_options(op: Op, session: Session[CallSettings]) -> None:
    for name in session.settings.given:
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
    op: Op, inputs: Sequence[Data], session: Session[CallSettings]
) -> Contraction[Any]:
    settings = session.settings
    _refuse_other_options(op, session)
    names = [i.name for i in op.inputs]
    if len(inputs) != len(names):
        takes = f"{counted(len(names), 'input')} ({', '.join(names)})"
        raise InputError(f"{op.name} takes {takes}, but got {len(inputs)}.")
    if isinstance(session.fmt, IntegerFormat):
        raise InputError(f"{op.name} gives floats here, and not {session.fmt.name}.")
    data = dict(zip(names, inputs, strict=True))
    data |= settings.inputs
    given = {key: session.tensor(key, value) for key, value in data.items()}
    if op is MATMUL:
        return bind_matmul(given, settings.transpose_b)
    if "mask" in given:
        _check_mask(given["mask"], session)
    return bind_attention(given, settings.scale, settings.causal)
