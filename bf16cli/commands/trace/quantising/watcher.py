"""Follows the model calls of a script, and quantises the model that has the most weights."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from bf16cli.commands.trace.measurement.traced_call import unwrapped
from bf16cli.commands.trace.quantising import findings, thresholds
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.run import ModelStudy
from bf16cli.commands.trace.quantising.runs import QuantisedCall
from bf16cli.commands.trace.record import Calls, ScriptCall
from bf16cli.commands.trace.script.channel import Channel
from bf16cli.commands.trace.script.hooks import ModelCallHooks
from bf16cli.commands.trace.watching.guard import note_refusal
from bf16cli.commands.trace.watching.outcome import Outcome
from bf16cli.commands.trace.watching.quiet import progress_reporter, unnoticed
from bf16cli.commands.trace.watching.spread import is_in_spread
from bf16cli.commands.trace.watching.survey import may_return_floats
from bf16cli.dispatch.values import tensors_in


def _size(model: Any) -> int:
    """How many values its matrices have. One that is still lazy has none."""
    with suppress(RuntimeError, ValueError):
        return sum(weight.numel() for weight in model.parameters() if weight.dim() > 1)
    return 0


class QuantisingWatcher:
    """`picked` is the number of the one call to examine, if there is such."""

    def __init__(
        self,
        plan: Plan,
        picked: int | None,
        on_examined: Callable[[], None] = lambda: None,
        on_missed: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._plan, self._picked = plan, picked
        self._on_examined, self._on_missed = on_examined, on_missed
        self._calls = 0
        # Of the largest model: its calls, and the most elements that an examined one was given.
        self._own_calls = self._largest_input = 0
        self._study: ModelStudy | None = None
        self._refusals: dict[tuple[str, ...], list[int]] = {}
        # The classes of the other models that have weights to cast.
        self._others: dict[str, None] = {}
        # The names of the model's own parts that the script has called by themselves.
        self._parts: dict[str, None] = {}
        self._missed: dict[str, None] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ModelCallHooks(self).installed():
            yield

    def is_call(self, model: Any, args: Any, kwargs: Any, method: Any) -> bool:
        with suppress(Exception), unnoticed():
            return may_return_floats(model, args, kwargs, method)
        # Examining it will say what is wrong.
        return True

    def missed(self, message: str) -> None:
        self._missed[message] = None
        self._on_missed(message)

    def on_call(
        self, model: Any, args: Any, kwargs: Any, method: Any, run: Callable[[], Any]
    ) -> Any:
        self._calls += 1
        if self._picked in (None, self._calls) and (study := self._study_of(unwrapped(model))):
            try:
                if self._is_due(study, (args, kwargs)):
                    with unnoticed(), progress_reporter() as reporter:
                        call = QuantisedCall(model, args, kwargs, method)
                        study.examine(self._calls, call, reporter)
                    self._on_examined()
            except Exception as error:
                note_refusal(self._refusals, error, self._calls)
        return run()

    def _study_of(self, model: Any) -> ModelStudy | None:
        """None for any model but the largest so far."""
        if self._study and self._study.model is model:
            return self._study
        if self._study:
            smaller, larger = sorted((model, self._study.model), key=_size)
            part = next((name for name, m in larger.named_modules() if m is smaller), None)
            if _size(smaller):
                (self._parts if part else self._others)[part or type(smaller).__name__] = None
            if larger is not model:
                return None
        self._study = ModelStudy(model, self._plan, has_more_calls=self._picked is None)
        self._refusals, self._own_calls, self._largest_input = {}, 0, 0
        return self._study

    def _is_due(self, study: ModelStudy, arguments: Any) -> bool:
        self._own_calls += 1
        size = sum(tensor.numel() for tensor in tensors_in(arguments))
        is_due = (
            # A limit is a claim about every call.
            bool(self._picked or self._plan.max_error)
            or is_in_spread(self._own_calls)
            or 0 < study.rows < thresholds.ENOUGH_ROWS
            or size > thresholds.MORE_ROWS_FACTOR * self._largest_input
        )
        self._largest_input = max(self._largest_input, size * is_due)
        return is_due

    def outcomes(self) -> list[Outcome]:
        """One for each format."""
        outcome = Outcome(None, self._calls, self._refusals, list(self._missed))
        if not (study := self._study) or not (records := study.records()):
            return [outcome]
        others = findings.other_models(list(self._others), records[0].model)
        others += findings.parts_called_alone(list(self._parts), records[0].model)
        return [
            replace(
                outcome,
                record=replace(
                    record,
                    call=record.call and ScriptCall(record.call.number, self._calls),
                    calls=Calls(self._calls, study.examined),
                    findings=[*record.findings, *others],
                ),
            )
            for record in records
        ]


@contextmanager
def watch_script(channel: Channel) -> Iterator[None]:
    """What is started in a script's process. It saves each result, as the script may be killed."""
    process = os.getpid()

    def save() -> None:
        if os.getpid() == process:
            channel.write("outcome", watcher.outcomes())

    plan, picked = channel.read("request")
    watcher = QuantisingWatcher(plan, picked, save, channel.note_missed)
    with watcher.watching():
        yield
    save()
