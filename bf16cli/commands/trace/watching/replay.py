"""A part of the journal as a module, which can be run and traced as often as any model call."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.sites import Site
from bf16cli.commands.trace.watching.journal import Entry, Result, history_of, outputs_of
from bf16cli.commands.trace.watching.past_call import PastCall, rebuilt
from bf16cli.dispatch.listener import ShadowListener
from bf16cli.dispatch.runs import Run
from bf16cli.dispatch.shadow_run import ShadowRun
from bf16cli.dispatch.source import call_as_if_at
from bf16cli.dispatch.unpacking import NamedOutputs

# The name under which a replay of a backward pass returns what that pass starts from.
LOSS = "the loss"
_MODELS = "models."


class OutputGone(Exception):
    """A replay needs a model's output, and that was dropped after its backward pass."""


class _Slot:
    """Stands for a result of an earlier entry of the same replay."""

    def __init__(self, result: Result) -> None:
        self.number, self.position = result.entry.number, result.position


def _step_of(entry: Entry) -> Callable[[Any, Any, bool], list[Tensor]]:
    """A closure, since a snapshot of the replay must not reach the entry and all behind it."""
    action = entry.action.again if isinstance(entry.action, PastCall) else entry.action

    def step(args: Any, kwargs: Any, has_gradients: bool) -> list[Tensor]:
        if entry.random_states:
            entry.random_states.restore()
        with torch.set_grad_enabled(entry.is_grad_enabled and has_gradients):
            return outputs_of(entry, call_as_if_at(entry.place, partial(action, *args, **kwargs)))

    return step


class Replay(torch.nn.Module):  # type: ignore[misc]
    """Computes `values` again, and returns them by name. `last` has the entries that made them.

    With `weights`, it runs the model calls too, goes backward from the values, and returns each
    weight's gradient under its name. `seeds` are the gradients that the backward pass starts with.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        last: list[Entry],
        weights: Mapping[str, Tensor] | None = None,
        seeds: list[Any] | None = None,
    ) -> None:
        super().__init__()
        entries = history_of(last, runs_models=weights is not None)
        numbers = {entry.number for entry in entries}

        def unlinked(value: Any) -> Any:
            if not isinstance(value, Result):
                return value
            if value.entry.number in numbers:
                return _Slot(value)
            if value.values is None:
                raise OutputGone
            return value.values

        called = (entry.action.model for entry in entries if isinstance(entry.action, PastCall))
        self.models = torch.nn.ModuleList({id(model): model for model in called}.values())
        self.steps = [(e.number, _step_of(e), rebuilt(unlinked, e.arguments)) for e in entries]
        self.values, self.seeds = rebuilt(unlinked, (dict(values), seeds))
        self.weights = dict(weights or {})
        self.goes_backward = weights is not None
        # The only output to return, if one is being explained.
        self.only: str | None = None
        self.starts_from_zero = False

    def forward(self) -> dict[str, Tensor]:
        # One gradient takes far less work than all. But the others may be needed to reach it, as
        # for a reentrant checkpoint or for autograd.grad.
        if self.only and self.only in self.weights:
            with suppress(RuntimeError, KeyError), catch_warnings(action="ignore"):
                return {self.only: self._outputs([self.only])[self.only]}
        outputs = self._outputs(list(self.weights))
        return {self.only: outputs[self.only]} if self.only else outputs

    def _outputs(self, wanted: list[str]) -> dict[str, Tensor]:
        for name, weight in self.weights.items():
            weight.requires_grad_(name in wanted or not isinstance(weight, torch.nn.Parameter))
        outputs, seeds = self._values_and_seeds()
        can_go_backward = all(output.requires_grad for output in outputs.values())
        if self.goes_backward and self.only not in outputs and can_go_backward:
            if self.starts_from_zero:
                seeds = [torch.zeros_like(output) for output in outputs.values()]
            torch.autograd.backward(list(outputs.values()), seeds)
            outputs |= {name: w.grad for name, w in self.weights.items() if w.grad is not None}
        return outputs

    def _values_and_seeds(self) -> tuple[dict[str, Tensor], Any]:
        results: dict[int, list[Tensor]] = {}

        def filled(value: Any) -> Any:
            return results[value.number][value.position] if isinstance(value, _Slot) else value

        for number, step, arguments in self.steps:
            args, kwargs = rebuilt(filled, arguments)
            results[number] = step(args, kwargs, self.goes_backward)
        return rebuilt(filled, self.values), rebuilt(filled, self.seeds)


class ReplayedCall(TracedCall):
    """Make it and use it inside `shadowing_switches`, since a replay sets its own modes."""

    model: Replay

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay, (), {})
        # Whether its last run with shadows drew random numbers.
        self.has_drawn = False

    def changed(self, **attributes: Any) -> "ReplayedCall":
        """The same replay with other attributes. This call is of no use afterwards."""
        for name, value in attributes.items():
            setattr(self.model, name, value)
        return ReplayedCall(self.model)

    def run_following(self, mode: Run) -> NamedOutputs:
        mode.follow_backward()
        return self.run(mode)

    def with_shadows(self, listener: ShadowListener) -> dict[str, tuple[Tensor, Tensor]]:
        """Each output, and what it would be in f32 with the same weights and decisions."""
        run = ShadowRun(self, listener)
        outputs, shadows = self.run(run).floats, run.output_shadows
        self.has_drawn = run.has_drawn
        return {
            name: (values, shadow.values if (shadow := shadows[name]) else values)
            for name, values in outputs.items()
        }


def name_as_in_script(site: Site) -> Site:
    """Takes the replay's own modules out of the site's names."""

    def own(name: str) -> str:
        return name.removeprefix(_MODELS).partition(".")[2]

    site.is_outside, site.module = not site.module, own(site.module)
    site.tensor = site.tensor and own(site.tensor)
    return site
