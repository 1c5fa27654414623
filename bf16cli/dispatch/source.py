"""Tells the user's code from PyTorch's and ours, and finds the line at which something happens."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any

import torch

from bf16cli.dispatch.private import BACKWARD_ENTRY

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Hooks such as spectral_norm live here. They run outside their module's forward.
_TORCH_HOOKS_FOLDER = os.path.join(_TORCH_FOLDER, "nn", "utils", "")

# A file and a line in it.
Place = tuple[str | None, int | None]


def is_torch_or_bf16cli_file(file: str) -> bool:
    return file.startswith((_TORCH_FOLDER, _OUR_FOLDER))


@cache
def is_users_file(file: str | None) -> bool:
    """Whether it belongs to no installed library. Code without a file was typed by the user."""
    if not file:
        return True
    is_installed = file.startswith(_LIBRARY_FOLDERS) or "site-packages" in file
    return not (is_installed or is_torch_or_bf16cli_file(file))


def first_argument(frame: FrameType) -> Any:
    """In a method's frame this is its object, even if that is not named `self`."""
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def call_as_outermost(function: Callable[[], Any]) -> Any:
    """Calls the function. `source_line` stops at this frame, so it never names our own caller."""
    return function()


def call_as_if_at(place: Place, function: Callable[[], Any]) -> Any:
    """Calls the function. `source_line` gives `place` for this frame, as a replay needs."""
    return function()


def _frames() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame, frame.f_lineno
        frame = frame.f_back


def current_users_line() -> Place:
    """The innermost file and line that is running and belongs to no library."""
    places = ((frame.f_code.co_filename, line) for frame, line in _frames())
    return next((place for place in places if is_users_file(place[0])), (None, None))


def current_line(stops_at_backward: bool = False) -> Place:
    """The `source_line` of the code that is running."""
    return source_line(_frames(), stops_at_backward)


def source_line(frames: Iterable[tuple[FrameType, int]], stops_at_backward: bool = False) -> Place:
    """The innermost file and line outside PyTorch, or else the innermost in one of its layers.

    `frames` go from the innermost outwards. With `stops_at_backward`, the line that started a
    backward pass does not count for the ops in it.
    """
    in_torch_layer: Place = None, None
    for frame, line in frames:
        code = frame.f_code
        if code is call_as_outermost.__code__:
            break
        if code is call_as_if_at.__code__:
            place: Place = first_argument(frame)
            return place
        if stops_at_backward and code.co_name == BACKWARD_ENTRY:
            break
        file = code.co_filename
        if not is_torch_or_bf16cli_file(file):
            return file, line
        is_layer = code.co_name == "forward" or file.startswith(_TORCH_HOOKS_FOLDER)
        if is_layer and not in_torch_layer[0]:
            in_torch_layer = file, line
    return in_torch_layer
