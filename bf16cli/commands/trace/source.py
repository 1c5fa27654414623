"""Where in the model's source something happens."""

import os
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(__file__) + os.sep
# Hooks such as spectral_norm run outside their module's forward.
_HOOKS = os.path.join(_TORCH, "nn", "utils", "")
# The frames outside this file's are the caller's, not the model's.
_CALLER = _OURS + "subject.py"


def is_pytorchs_or_ours(file: str) -> bool:
    return file.startswith((_TORCH, _OURS))


def first_argument(frame: FrameType) -> Any:
    """For a method that is its object, whatever it calls it."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def source_line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str | None, int | None]:
    """The first line of the model's own code, or else of PyTorch's layers, from the inside out."""
    layer: tuple[str | None, int | None] = None, None
    for frame, line in frames:
        file = frame.f_code.co_filename
        if file == _CALLER:
            break
        if not is_pytorchs_or_ours(file):
            return file, line
        if not layer[0] and (frame.f_code.co_name == "forward" or file.startswith(_HOOKS)):
            layer = file, line
    return layer
