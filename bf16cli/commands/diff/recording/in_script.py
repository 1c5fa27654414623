"""Records a script's model calls, in the script's process. The script's own run is not changed."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.nn import Module

from bf16cli.commands.diff.recorded import Recording
from bf16cli.commands.diff.recording.examined_call import held_tensors
from bf16cli.commands.diff.recording.recorder import Recorder
from bf16cli.commands.diff.recording.recording_run import RecordingRun
from bf16cli.commands.trace.measurement.traced_call import unwrapped
from bf16cli.commands.trace.script.channel import Channel
from bf16cli.commands.trace.script.hooks import ModelCallHooks
from bf16cli.commands.trace.watching.follower import PausableMode
from bf16cli.commands.trace.watching.quiet import progress_reporter, unnoticed
from bf16cli.commands.trace.watching.survey import may_return_floats
from bf16cli.dispatch.originals import keeping_originals_of_casts
from bf16cli.dispatch.private import arrives_whole, is_in_backward_pass, is_making_a_graph
from bf16cli.dispatch.values import tensors_in
from bf16cli.errors import InputError
from bf16cli.reporter import Reporter


class _BetweenCalls(PausableMode):
    """Shadows what the script does with a call's results, since the next call may read that."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._run = RecordingRun(None, recorder.graph, recorder.guard, Reporter())
        self.has_seen_backward = False

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.has_seen_backward |= is_in_backward_pass()
        is_followed = self.is_on and not self.has_seen_backward and not is_making_a_graph()
        if not is_followed or not any(
            map(self._recorder.graph.is_computed, tensors_in((args, kwargs)))
        ):
            return op(*args, **kwargs)
        if arrives_whole(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is torch.ops.aten.index_select.default and args[1] == 0 and args[0].ndim > 2:
            # Beam search reorders its cache so.
            self._recorder.origins = args[2].tolist()
        self._run.returned = []
        try:
            return self._run.intercept(op, args, kwargs)
        except Exception:  # No error of ours may reach the script, and no op may run twice.
            self._recorder.has_lost_shadows = True
            return self._run.returned[0] if self._run.returned else op(*args, **kwargs)
        finally:
            self._run.returned = []


class _Listener:
    def __init__(self, channel: Channel) -> None:
        self._recorder, self.missed = Recorder(channel.read("request")), channel.note_missed
        self.between = _BetweenCalls(self._recorder)
        self._refusal: InputError | None = None

    def outcome(self) -> Recording | InputError:
        if self.between.has_seen_backward:
            self.missed(
                "It runs a backward pass. The gradients, and any model calls after that, were not"
                " compared. For gradients, use bf16cli.match."
            )
        return self._refusal or self._recorder.recording

    def is_call(self, model: Module, args: Any, kwargs: Any, method: Any) -> bool:
        with suppress(Exception), self.between.paused(), unnoticed():
            return may_return_floats(model, args, kwargs, method)
        return True

    def on_call(
        self, model: Module, args: Any, kwargs: Any, method: Any, run: Callable[[], Any]
    ) -> Any:
        if self._refusal or self.between.has_seen_backward:
            return run()
        self.between.turn(False)
        model = unwrapped(model)
        with self._guarded(), unnoticed(), progress_reporter() as reporter:
            self._recorder.examine(model, args, kwargs, method, reporter)
        try:
            output = run()
        except BaseException:
            # The script may catch it and go on.
            self._recorder.drop_call()
            raise
        if not self._refusal:
            with self._guarded():
                self._recorder.note_real(output, lambda: held_tensors(model, args, kwargs, output))
            self.between.turn(True)
        return output

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """No error of ours may reach the script."""
        try:
            yield
        except InputError as error:
            self._refusal = InputError(*error.args)
        except Exception as error:
            self._refusal = InputError(
                f"A call could not be recorded. {type(error).__name__}: {error}"
            )


@contextmanager
def record_script(channel: Channel) -> Iterator[None]:
    process, listener = os.getpid(), _Listener(channel)
    with keeping_originals_of_casts(), ModelCallHooks(listener).installed():
        yield
    listener.between.turn(False)
    if os.getpid() == process:
        channel.write("outcome", listener.outcome())
