"""The ways in which a call marks its padding. Each gives (batch, sequence), with True there."""

import sys
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch.source import first_argument

# The label that PyTorch's losses ignore.
_IGNORED = -100
# The loops of transformers' generate() that go on feeding a sequence after its end.
_GENERATING = ("_sample", "sample", "greedy_search")


def is_matrix(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 2 and value.numel() > 0


def hidden_by_mask(mask: Tensor, mark: bool | None) -> Tensor | None:
    """`mark` is the value that stands for padding, if a convention tells. None if in doubt."""
    if mask.is_floating_point() and (mask < 0).any():
        # It is added to the scores, so it hides where no weight is left.
        hidden = mask.float().exp() == 0
        readings = [hidden] * bool((hidden | (mask == 0)).all())
    elif ((mask == 0) | (mask == 1)).all() and not (mark and mask.is_floating_point()):
        readings = [mask == each for each in (False, True) if mark in (None, each)]
    else:
        return None if mask.any() else mask != 0
    # An example is never all padding. That tells the sense, where the longest fills its row.
    possible = [hidden for hidden in readings if not hidden.all(-1).any()]
    return possible[0] if len(possible) == 1 else None


def after_last_label(labels: Tensor) -> Tensor:
    """An ignored label before the last real one is a prompt's, and no padding."""
    labels_to_come = (labels != _IGNORED).flip(-1).cumsum(-1).flip(-1)
    return (labels_to_come == 0) & (labels_to_come[:, :1] > 0)


def finished_sequences(model: torch.nn.Module) -> Tensor | None:
    """Only the variable of generate() tells: the call's mask shows its filler as real tokens."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name in _GENERATING and first_argument(frame) is model:
            unfinished = frame.f_locals.get("unfinished_sequences")
            if isinstance(unfinished, Tensor) and unfinished.dim() == 1:
                return (unfinished == 0)[:, None]
    return None
