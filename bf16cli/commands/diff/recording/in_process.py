"""Records one call of a callable, for `bf16cli.diff`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bf16cli.commands.diff.recorded import Recording, Request
from bf16cli.commands.diff.recording.examined_call import as_module
from bf16cli.commands.diff.recording.recorder import Recorder
from bf16cli.dispatch.unpacking import unpacked
from bf16cli.errors import InputError
from bf16cli.reporter import Reporter


def record_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    request: Request,
    reporter: Reporter,
) -> Recording:
    model, recorder = as_module(function), Recorder(request, has_more_calls=False)
    call = recorder.examine(model, args, kwargs, None, reporter)
    try:
        # One that cannot be followed cannot be restored either.
        returned = call.run_as_it_is() if call else unpacked(model(*args, **kwargs))
    except Exception as error:
        side, cause = "A" if request.is_reference else "B", f"{type(error).__name__}: {error}"
        raise InputError(f"{side} fails on these inputs.", cause.partition("\n")[0]) from error
    recorder.note_real(returned)
    return recorder.recording
