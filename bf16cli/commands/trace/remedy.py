"""Tries keeping modules in f32, by really running the model so."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.blame import rounding_error
from bf16cli.commands.trace.outputs import MANY_VALUES, Target
from bf16cli.commands.trace.record import Remedy
from bf16cli.commands.trace.recorder import Recorder
from bf16cli.commands.trace.returns import Returns
from bf16cli.commands.trace.runs import Run
from bf16cli.commands.trace.snapshot import stand_in
from bf16cli.commands.trace.traced_call import Subject, stored_tensors
from bf16cli.commands.trace.values import mapped, widened
from bf16cli.fast_dataclass import fast_dataclass

# Any change rounds the rest of the run afresh, which alone can remove a fifth of an error. So a
# remedy may leave at most this part of the error, and less where few values make chance larger.
_BEATS_CHANCE, _BEATS_CHANCE_ON_FEW = 0.78, 0.5
# Once no more than this is left, no wider remedy is tried.
_GOOD_ENOUGH = 0.05
# A wider remedy must leave this many times less than a narrower one that works.
_CLEARLY_BETTER = 3
_TRIES = 3
# An input is left in f32 if its cast has this share of the error, and alone makes an error of this
# many roundings of the output.
_LEAST_SHARE, _HARMFUL_ROUNDINGS = 0.01, 4
# To keep a larger part of the ops than this is to keep the whole model.
_MOST = 0.9


def _is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def _outermost(names: Sequence[str]) -> list[str]:
    return [a for a in names if not any(a != b and _is_within(a, b) for b in names)]


class _KeepingRun(Run):
    """The kept modules have their f32 weights and widen their inputs."""

    def __init__(self, subject: Subject, kept: Sequence[str], cast_back: dict[str, Any]) -> None:
        super().__init__()
        self._subject, self._kept, self._cast_back = subject, kept, cast_back

    def prepare(self, model: torch.nn.Module) -> None:
        for name in self._kept:
            module = model.get_submodule(name)
            for path in stored_tensors(module):
                tensor = self._subject.stored[f"{name}.{path}"]
                owner, _, attribute = path.rpartition(".")
                value = stand_in(tensor, self._subject.wide[id(tensor)])
                setattr(module.get_submodule(owner), attribute, value)
            self._wrap(module, self._cast_back.get(name))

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


def _overflowing_parts(returns: Returns) -> list[str]:
    """The model's children whose results overflow, and each next one, which scales them back."""
    parts = _outermost([name for name in returns.counts if name])
    pairs = zip([None, *parts], parts, strict=False)
    return [part for before, part in pairs if returns.too_large & {before, part}]


def _keepable(names: Sequence[str], returns: Returns) -> list[str]:
    """Each module, or its nearest ancestor that can be kept in f32. The whole model cannot."""
    found = []
    for name in names:
        # A list of layers is never called, and a result that overflows cannot be cast back.
        while name and (name not in returns.counts or name in returns.too_large):
            name = name.rpartition(".")[0]
        if name and name not in found:
            found.append(name)
    return _outermost(found)


def _candidates(
    suspects: Sequence[str], paths: Sequence[Sequence[str]], returns: Returns
) -> Iterator[tuple[list[str], set[str]]]:
    """The suspects, then with the paths to their amplifiers, then their parents, and so on up.

    With each come the modules that must hand their results on in f32.
    """
    names = _keepable(suspects, returns)
    if names:
        yield names, set()
        if on_paths := [name for path in paths for name in path]:
            amplifiers = {path[-1] for path in paths}
            yield _keepable([*suspects, *on_paths], returns), set(on_paths) - amplifiers
    elif returns.too_large.intersection(suspects):
        yield _overflowing_parts(returns), set()
    while names := _keepable([name.rpartition(".")[0] for name in names], returns):
        yield names, set()


@fast_dataclass
class RemedySearch:
    subject: Subject
    tape: Recorder
    target: Target
    error: float

    def find(
        self, suspects: Sequence[str], paths: Sequence[Sequence[str]], may_widen: bool
    ) -> Remedy | None:
        """`paths` lead from suspects to the modules that amplify their roundings."""
        has_many_values = self.target.reference.numel() >= MANY_VALUES
        most_left = _BEATS_CHANCE if has_many_values else _BEATS_CHANCE_ON_FEW
        tries = (_TRIES if may_widen else 1) + bool(paths)
        candidates = islice(_candidates(suspects, paths, self.tape.returns), tries)
        best, inputs = None, self._harmed_inputs()
        for number, (names, handing_on) in enumerate(candidates):
            if number and self._is_most_of_the_model(names):
                break
            remedy = self._measure(names, handing_on, inputs) if inputs else None
            if not (remedy := remedy or self._measure(names, handing_on, [])):
                continue
            if (left := self.target.left(remedy.error_after, self.error)) <= most_left:
                best, most_left = remedy, left / _CLEARLY_BETTER
                if left <= _GOOD_ENOUGH:
                    break
        return best

    def _harmed_inputs(self) -> list[str]:
        """The model's inputs whose own cast does harm. A module widens them too late."""
        roundings = self.target.relative(self.error) / rounding_error(self.tape.dtype)
        least = max(_LEAST_SHARE, (_HARMFUL_ROUNDINGS / roundings) ** 2)
        harmed = {s.tensor for s in self.tape.sites if s.op == "input" and s.share >= least}
        given = self.subject.input_names.values()
        return [name for names in given if names[0] in harmed for name in names]

    def _is_most_of_the_model(self, names: Sequence[str]) -> bool:
        inside = [any(_is_within(site.module, name) for name in names) for site in self.tape.sites]
        return sum(inside) > _MOST * len(inside)

    def _may_cast_back(self, name: str) -> bool:
        """Autocast takes f32 anywhere, and no op after the model's output needs it narrow."""
        returns, last = self.tape.returns, self.tape.maker_of(self.target.name)
        makes_output = last and _is_within(last.module, name) and returns.counts[name] == 1
        fits = name in returns.narrow and name not in returns.too_large
        return fits and not makes_output and not self.subject.autocast

    def _measure(
        self, names: Sequence[str], handing_on: set[str], inputs: list[str]
    ) -> Remedy | None:
        subject = self.subject
        wide = [name for name in names if name in handing_on or not self._may_cast_back(name)]
        cast_back = {name: self.tape.dtype for name in names if name not in wide}
        try:
            outputs = subject.run(_KeepingRun(subject, names, cast_back), f32_inputs=inputs)
            error = self.target.error(outputs.floats[self.target.name])
        except Exception:  # The model's code cannot mix the two formats there.
            return None
        kept = _all_names(subject, names)
        return Remedy(kept, error, _all_names(subject, wide), _tied(subject, kept), inputs)


def _all_names(subject: Subject, names: Sequence[str]) -> list[str]:
    """A module that is used in two places must be kept in both."""
    modules = dict(subject.model.named_modules(remove_duplicate=False))
    return [other for name in names for other in modules if modules[other] is modules[name]]


def _tied(subject: Subject, kept: Sequence[str]) -> list[str]:
    """The kept weights that a module which stays narrow shares."""
    inside = {name for name in subject.stored if any(_is_within(name, module) for module in kept)}
    outside = {id(tensor) for name, tensor in subject.stored.items() if name not in inside}
    return sorted(name for name in inside if id(subject.stored[name]) in outside)
