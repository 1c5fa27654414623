"""From the name, inputs and options of a matmul or an attention to the contraction."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bf16cli.api.options.computing import OPTIONS_OF_OPS
from bf16cli.api.options.shared import Data
from bf16cli.api.workspace import Workspace
from bf16cli.engine.attention import pose_attention
from bf16cli.engine.contraction import Contraction
from bf16cli.engine.matmul import pose_matmul
from bf16cli.errors import InputError
from bf16cli.formats.elements import IntegerFormat
from bf16cli.ops.contractions import MATMUL, OPTIONS
from bf16cli.ops.op import Op
from bf16cli.tensors.tensor import Tensor
from bf16cli.text import counted, joined


def _refuse_other_options(op: Op, space: Workspace) -> None:
    for name in (name for name, value in space.settings.items() if value is not False):
        if name in OPTIONS_OF_OPS - {*OPTIONS[op.name], "accumulate"}:
            takes = joined([f"`{option}`" for option in OPTIONS[op.name]])
            raise InputError(f"{op.name} takes no `{name}`. Its options are {takes}.")


def _check_mask(mask: Tensor, space: Workspace) -> None:
    is_binary = all(np.isin(part, (0, 1)).all() for part in mask.chunks())
    if mask.element.is_integer and not is_binary:
        raise InputError(
            f"{mask.label} holds integers other than 0 and 1. A mask is bool, or floats to add."
        )
    if is_binary and not mask.element.is_integer and any(part.any() for part in mask.chunks()):
        space.host.note(
            f"{mask.label} holds floats, so its 0 and 1 are added to the scores, as in PyTorch."
            " To hide keys, give bools or -inf."
        )


def bind_contraction(op: Op, inputs: Sequence[Data], space: Workspace) -> Contraction[Any]:
    settings = space.settings
    _refuse_other_options(op, space)
    names = [i.name for i in op.inputs]
    if len(inputs) != len(names):
        takes = f"{counted(len(names), 'input')} ({', '.join(names)})"
        raise InputError(f"{op.name} takes {takes}, but got {len(inputs)}.")
    if isinstance(space.fmt, IntegerFormat):
        raise InputError(f"{op.name} gives floats here, and not {space.fmt.name}.")
    data = dict(zip(names, inputs, strict=True))
    data |= {key: settings[key] for key in ("bias", "mask") if key in settings}
    given = {key: space.tensor(key, value) for key, value in data.items()}
    if op is MATMUL:
        return pose_matmul(given, settings.get("transpose_b", False))
    if "mask" in given:
        _check_mask(given["mask"], space)
    return pose_attention(given, settings.get("scale"), settings.get("causal", False))
