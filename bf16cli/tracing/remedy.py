"""Tries keeping modules in f32, by really running the model so."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bf16cli.records.trace import Remedy
from bf16cli.tracing.borrowing import stand_in
from bf16cli.tracing.outputs import MANY_VALUES, Target
from bf16cli.tracing.recorder import Recorder
from bf16cli.tracing.runs import Run
from bf16cli.tracing.subject import Subject, stored_tensors
from bf16cli.tracing.values import mapped, widened

# Any change rounds the rest of the run afresh, which alone has removed a fifth of an error.
# A remedy may leave at most this part, or the second where few values make chance larger.
_BEATS_CHANCE, _BEATS_CHANCE_ON_FEW = 0.78, 0.5
# Once no more than this is left, no wider remedy is tried.
_GOOD_ENOUGH = 0.05
_TRIES = 3
# To keep more of the ops than this is to keep the whole model.
_MOST = 0.9


def _is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def _outermost(names: Sequence[str]) -> list[str]:
    return [a for a in names if not any(a != b and _is_within(a, b) for b in names)]


class _KeepingRun(Run):
    """The kept modules have their f32 weights and widen their inputs."""

    def __init__(self, subject: Subject, kept: Sequence[str], rounding: dict[str, Any]) -> None:
        super().__init__()
        self._subject, self._kept, self._rounding = subject, kept, rounding

    def prepare(self, model: torch.nn.Module, arguments: list[Any]) -> None:
        for name in self._kept:
            module = model.get_submodule(name)
            for path in stored_tensors(module):
                tensor = self._subject.stored[f"{name}.{path}"]
                owner, _, attribute = path.rpartition(".")
                value = stand_in(tensor, self._subject.wide[id(tensor)])
                setattr(module.get_submodule(owner), attribute, value)
            self._wrap(module, self._rounding.get(name))

    def _wrap(self, module: torch.nn.Module, dtype: Any) -> None:
        contexts = ExitStack()

        def widen(value: Any) -> Any:
            return widened(value) if isinstance(value, Tensor) else value

        def narrow(value: Any) -> Any:
            if isinstance(value, dict):  # A model library's own kind of mapping.
                for key in list(value):
                    value[key] = mapped(narrow, value[key])
            is_wide = isinstance(value, Tensor) and value.dtype == torch.float32
            return value.to(dtype) if is_wide else value

        def enter(module: Any, args: Any, kwargs: Any) -> Any:
            contexts.enter_context(torch.autocast(self._subject.device.type, enabled=False))
            return mapped(widen, (args, kwargs))

        def leave(module: Any, args: Any, output: Any) -> Any:
            contexts.close()
            return mapped(narrow, output) if dtype else output

        module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(leave, always_call=True)


def _stretch_too_large(tape: Recorder) -> list[str]:
    """The model's parts whose results overflow, and each next one, which brings them back."""
    parts = _outermost([name for name in tape.called if name])
    pairs = zip([None, *parts], parts, strict=False)
    return [part for before, part in pairs if tape.returns_too_large & {before, part}]


def _candidates(
    suspects: Sequence[str], ways: Sequence[Sequence[str]], tape: Recorder
) -> Iterator[tuple[list[str], set[str]]]:
    """The suspects, then with their amplifiers, then their parents. The whole model is no remedy.

    With each come the modules that must hand their results on in f32.
    """

    def usable(name: str) -> str:
        # A list of layers is never called, and a result that overflows cannot be cast back.
        while name and (name not in tape.called or name in tape.returns_too_large):
            name = name.rpartition(".")[0]
        return name

    names = list(suspects)
    if not any(map(usable, names)) and tape.returns_too_large.intersection(names):
        yield _stretch_too_large(tape), set()
    joined = [*suspects, *(name for way in ways for name in way)] if ways else []
    while names := [name for name in dict.fromkeys(map(usable, names)) if name]:
        names = _outermost(names)
        yield names, set()
        if joined := _outermost([name for name in dict.fromkeys(map(usable, joined)) if name]):
            yield joined, {name for way in ways for name in way} - {way[-1] for way in ways}
            joined = []
        names = [name.rpartition(".")[0] for name in names]


def find_remedy(
    subject: Subject,
    tape: Recorder,
    target: Target,
    error: float,
    suspects: Sequence[str],
    ways: Sequence[Sequence[str]],
    dtype: Any,
    may_widen: bool,
) -> Remedy | None:
    last = tape.maker_of(target.name)
    needed = _BEATS_CHANCE if target.reference.numel() >= MANY_VALUES else _BEATS_CHANCE_ON_FEW
    best = None
    tries = (_TRIES if may_widen else 1) + bool(ways)
    for number, (names, handing_on) in enumerate(islice(_candidates(suspects, ways, tape), tries)):
        inside = [any(_is_within(site.module, name) for name in names) for site in tape.sites]
        if number and sum(inside) > _MOST * len(inside):
            break
        # Autocast takes f32 anywhere, and the model's own output has nothing after it to suit.
        unrounded = [
            name
            for name in names
            if name not in tape.returns_narrow
            or name in tape.returns_too_large
            or subject.autocast
            or name in handing_on
            or (last and _is_within(last.module, name) and tape.called[name] == 1)
        ]
        rounding = {name: dtype for name in names if name not in unrounded}
        try:
            after = target.error(subject.run(_KeepingRun(subject, names, rounding))[target.name])
        except Exception:  # The model's code cannot mix the two formats there.
            continue
        if (left := target.left(after, error)) <= needed:
            # A wider remedy has to do clearly better.
            kept, wide = _all_names(subject, names), _all_names(subject, unrounded)
            best, needed = Remedy(kept, after, wide, _tied(subject, kept)), left / 3
            if left <= _GOOD_ENOUGH:
                break
    return best


def _all_names(subject: Subject, names: Sequence[str]) -> list[str]:
    """A module that is used in two places must be kept in both."""
    modules = dict(subject.model.named_modules(remove_duplicate=False))
    return [other for name in names for other in modules if modules[other] is modules[name]]


def _tied(subject: Subject, kept: Sequence[str]) -> list[str]:
    """The kept weights that a module which stays narrow shares."""
    inside = {name for name in subject.stored if any(_is_within(name, module) for module in kept)}
    outside = {id(tensor) for name, tensor in subject.stored.items() if name not in inside}
    return sorted(name for name in inside if id(subject.stored[name]) in outside)
