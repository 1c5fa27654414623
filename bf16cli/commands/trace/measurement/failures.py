"""What to say when a run fails, and whose fault that is."""

import linecache
import re
from traceback import walk_tb
from typing import Any

from bf16cli.commands.trace.naming import module_text
from bf16cli.commands.trace.record import TraceRecord
from bf16cli.dispatch.source import first_argument, source_line
from bf16cli.errors import InputError


class FormatFailure(InputError):
    """The model raises an error in a narrow format, and none in f32."""

    # The record of the call, which is set before this is raised.
    record: TraceRecord


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]


def our_failure(error: Exception) -> InputError:
    return InputError(
        "trace cannot follow this call. That is a limit of trace, and no fault of the model.",
        _cause(error),
    )


def model_failure(
    model: Any, how: str, error: Exception, kind: type[InputError] = InputError
) -> InputError:
    """Names the module and the line. An error from outside every module is ours instead."""
    frames = list(walk_tb(error.__traceback__))[::-1]
    names = {id(module): name for name, module in model.named_modules()}
    selves = (id(first_argument(frame)) for frame, _ in frames)
    module = next((names[key] for key in selves if key in names), None)
    if module is None:
        return our_failure(error)
    file, line = source_line(frames)
    place = [f"{file}:{line}", linecache.getline(file, line or 0).strip()] if file else []
    message = f"The model fails {how}. It stops in {module_text(module)}."
    # PyTorch has no error classes for these two, so only its text shows which advice to add.
    if "without overflow" in str(error) and isinstance(error, RuntimeError):
        message += (
            " A constant there is past the format's range. For a mask, write"
            " torch.finfo(x.dtype).min in place of a number such as -1e9."
        )
    elif re.search(r"(?i)\bfloat\b", str(error)) and re.search(r"(?i)half|bfloat16", str(error)):
        message += (
            " An f32 tensor meets a narrow one there. Look before it for a tensor that is made"
            " without a dtype, as by torch.zeros(n), or for a float() that is not cast back."
        )
    return kind(message, *filter(None, place), _cause(error))
