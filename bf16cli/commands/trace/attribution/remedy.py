"""Searches for modules to keep in f32, and measures each candidate with a real run."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution.reliability import PRODUCTS
from bf16cli.commands.trace.keeping import compute_in_f32
from bf16cli.commands.trace.measurement.outputs import MeasuredOutput
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.record import Remedy
from bf16cli.commands.trace.recording.module_outputs import ModuleOutputs
from bf16cli.commands.trace.recording.tape import Tape
from bf16cli.commands.trace.sites import rounding_error
from bf16cli.dispatch.repeatable_call import stored_tensors
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.snapshot import stand_in
from bf16cli.fast_dataclass import fast_dataclass


def _is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def _outermost(names: Sequence[str]) -> list[str]:
    return [a for a in names if not any(a != b and _is_within(a, b) for b in names)]


class _RemedyRun(NarrowRun):
    """The kept modules have their f32 weights and widen their inputs."""

    def __init__(self, traced: TracedCall, kept: Sequence[str], cast_back: dict[str, Any]) -> None:
        super().__init__()
        self._traced, self._kept, self._cast_back = traced, kept, cast_back

    def start(self, model: torch.nn.Module) -> None:
        for name in self._kept:
            module = model.get_submodule(name)
            for path in stored_tensors(module):
                tensor = self._traced.stored[f"{name}.{path}"]
                owner, _, attribute = path.rpartition(".")
                value = stand_in(tensor, self._traced.wide[id(tensor)])
                setattr(module.get_submodule(owner), attribute, value)
            compute_in_f32(module, self._traced.device.type, self._cast_back.get(name))


def _overflowing_parts(outputs: ModuleOutputs) -> list[str]:
    """The children whose results overflow, each with the next one, which may scale them down."""
    parts = _outermost([name for name in outputs.counts if name])
    pairs = zip([None, *parts], parts, strict=False)
    return [part for before, part in pairs if outputs.too_large & {before, part}]


def _keepable(names: Sequence[str], outputs: ModuleOutputs) -> list[str]:
    """Each module, or its nearest ancestor that can be kept in f32. The whole model cannot."""
    found = []
    for name in names:
        # A list of layers is never called, and a result that overflows cannot be cast back.
        while name and (name not in outputs.counts or name in outputs.too_large):
            name = name.rpartition(".")[0]
        if name and name not in found:
            found.append(name)
    return _outermost(found)


def _candidates(
    blamed: Sequence[str], paths: Sequence[Sequence[str]], outputs: ModuleOutputs
) -> Iterator[tuple[list[str], set[str]]]:
    """The sets of modules to try, each with those of them that must return f32.

    First come the blamed modules, then those with the paths to their amplifiers, then their
    parents, and so on up.
    """
    names = _keepable(blamed, outputs)
    if names:
        yield names, set()
        if on_paths := [name for path in paths for name in path]:
            amplifiers = {path[-1] for path in paths}
            yield _keepable([*blamed, *on_paths], outputs), set(on_paths) - amplifiers
    elif outputs.too_large.intersection(blamed):
        yield _overflowing_parts(outputs), set()
    while names := _keepable([name.rpartition(".")[0] for name in names], outputs):
        yield names, set()


@fast_dataclass
class RemedySearch:
    traced: TracedCall
    tape: Tape
    target: MeasuredOutput
    error: float

    def find(
        self, blamed: Sequence[str], paths: Sequence[Sequence[str]], share: float
    ) -> Remedy | None:
        """The smallest set of modules that clearly lowers the error, unless a larger does far more.

        `paths` lead from the blamed modules to those that amplify their roundings, and `share` is
        the blamed modules' own.
        """
        if not self.error:
            return None
        most_left = thresholds.MAX_LEFT_BY_REMEDY_ON_FEW
        if self.target.reference.numel() >= thresholds.MANY_VALUES:
            most_left = thresholds.MAX_LEFT_BY_REMEDY
        levels = thresholds.REMEDY_LEVELS if share >= thresholds.MIN_SHARE_TO_TRY_PARENTS else 1
        tries = levels + bool(paths)
        outputs = self.tape.module_outputs
        candidates = chain(
            self._overflowing(blamed), islice(_candidates(blamed, paths, outputs), tries)
        )
        best, inputs = None, self._inputs_to_keep()
        # An input that is left whole may be all that is needed.
        if inputs and (remedy := self._measure([], set(), inputs)):
            left = self.target.fraction_left(remedy.error_left, self.error)
            if left <= thresholds.GOOD_REMEDY_LEFT:
                return remedy
        for number, (names, returning_f32) in enumerate(candidates):
            if number and self._is_most_of_the_model(names):
                break
            remedy = self._measure(names, returning_f32, inputs) if inputs else None
            if not (remedy := remedy or self._measure(names, returning_f32, [])):
                continue
            if (left := self.target.fraction_left(remedy.error_left, self.error)) <= most_left:
                best, most_left = remedy, left / thresholds.LARGER_REMEDY_FACTOR
                if left <= thresholds.GOOD_REMEDY_LEFT:
                    break
        return best

    def _overflowing(self, blamed: Sequence[str]) -> Iterator[tuple[list[str], set[str]]]:
        """Only the layers that overflow, with f32 results, in case the later code takes those."""
        too_large = self.tape.module_outputs.too_large
        if too_large.intersection(blamed):
            sites = (site for site in self.tape.sites if site.overflows and site.op in PRODUCTS)
            names = _outermost(list(dict.fromkeys([*blamed, *(site.module for site in sites)])))
            if all(names):
                yield names, set(names)

    def _inputs_to_keep(self) -> list[str]:
        """The inputs whose own cast has a large error. A module would widen them too late."""
        roundings = self.target.relative(self.error) / rounding_error(self.tape.dtype)
        least = max(thresholds.MIN_INPUT_SHARE, (thresholds.MIN_ROUNDINGS / roundings) ** 2)
        too_coarse = {s.tensor for s in self.tape.sites if s.op == "input" and s.share >= least}
        given = self.traced.input_names.values()
        return [name for names in given if names[0] in too_coarse for name in names]

    def _is_most_of_the_model(self, names: Sequence[str]) -> bool:
        inside = [any(_is_within(site.module, name) for name in names) for site in self.tape.sites]
        return sum(inside) > thresholds.MAX_KEPT_FRACTION * len(inside)

    def _should_cast_back(self, name: str) -> bool:
        """Whether the module's results should be cast back to the narrow format.

        That is needless under autocast, which accepts f32 anywhere, and for the model's own output.
        """
        outputs, last = self.tape.module_outputs, self.tape.producer_of(self.target.name)
        makes_output = last and _is_within(last.module, name) and outputs.counts[name] == 1
        fits = name in outputs.narrow and name not in outputs.too_large
        return fits and not makes_output and not self.traced.autocast

    def _measure(
        self, names: Sequence[str], returning_f32: set[str], inputs: list[str]
    ) -> Remedy | None:
        traced = self.traced
        wide = [name for name in names if name in returning_f32 or not self._should_cast_back(name)]
        cast_back = {name: self.tape.dtype for name in names if name not in wide}
        try:
            outputs = traced.run(_RemedyRun(traced, names, cast_back), wide_inputs=inputs)
            error = self.target.error(outputs.floats[self.target.name])
        except Exception:  # The model's code cannot mix the two formats there.
            return None
        kept = _all_names(traced, names)
        return Remedy(kept, error, _all_names(traced, wide), _tied(traced, kept), inputs)


def _all_names(traced: TracedCall, names: Sequence[str]) -> list[str]:
    """A module that is used in two places must be kept in both."""
    modules = dict(traced.model.named_modules(remove_duplicate=False))
    return [other for name in names for other in modules if modules[other] is modules[name]]


def _tied(traced: TracedCall, kept: Sequence[str]) -> list[str]:
    """The kept weights that a module which stays narrow shares."""
    inside = {name for name in traced.stored if any(_is_within(name, module) for module in kept)}
    outside = {id(tensor) for name, tensor in traced.stored.items() if name not in inside}
    return sorted(name for name in inside if id(traced.stored[name]) in outside)
