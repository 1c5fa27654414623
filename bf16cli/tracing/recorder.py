"""Records a narrow run, and makes every op again in f32 beside it.

An op is made on the shadows of its arguments, which gives the shadow of its result. It is also
made on the arguments themselves, widened, and what the real result differs from that is its own
error. Integer results have no shadow, so both runs take the narrow run's decisions.
"""

import math
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.tracing.calls import Call, results_of, written_tensors
from bf16cli.tracing.measuring import Measurement
from bf16cli.tracing.runs import ReferenceRun, Run
from bf16cli.tracing.shadow import Shadowed, Shadows
from bf16cli.tracing.subject import Subject
from bf16cli.tracing.tape import Operand, Parting, Result, Site, Step
from bf16cli.tracing.values import (
    NARROW,
    as_real,
    distance,
    finite_part,
    is_float8,
    is_plain,
    sample,
    tensors_in,
    widened,
)

# Code that guards f16 against overflow clamps a little under 65504.
_NEAR_F16_MAX = 60_000
# Bits that are read back within this distance of their source are a cast made by hand.
_HAND_CAST_ERROR = 0.2
# Two f32 runs that sum in different orders stay well within this of each other.
_F32_NOISE = 1e-4


def _is_overflow_guard(call: Call, args: tuple[Any, ...]) -> bool:
    """A clamp to the range of f16, which the model would not make in f32."""
    if not call.name.startswith("clamp") or args[0].dtype != torch.float16:
        return False
    bounds = [torch.as_tensor(bound) for bound in args[1:] if bound is not None]
    return all(bound.abs().min() >= _NEAR_F16_MAX for bound in bounds)


def _unchanged(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values.clone()


class Recorder(Run):
    def __init__(self, subject: Subject, reference: ReferenceRun) -> None:
        super().__init__()
        self._subject, self._reference = subject, reference
        self._input_names = subject.input_names()
        self._shadows = Shadows()
        self._stored: dict[Any, list[tuple[str, str]]] = {}
        self._deciders: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        self._bits: tuple[Tensor, Shadowed | None] | None = None
        self._returns: Counter[str] = Counter()
        self.steps: list[Step] = []
        self.sites: list[Site] = []
        self.outputs: dict[str, Shadowed | None] = {}
        # The sites whose flipped decisions were used.
        self.flipped: dict[Site, None] = {}
        # Where an op made NaN or inf of finite arguments: how to ask who spoiled those.
        self.spoiled: dict[Site, list[tuple[Operand, Tensor]]] = {}
        self._partings: list[Parting] = []
        # How often each module returns, in that order, those that return narrow values, and
        # those whose values in f32 the format could not hold.
        self.called: Counter[str] = Counter()
        self.returns_narrow: set[str] = set()
        self.returns_too_large: set[str] = set()

    def prepare(self, model: torch.nn.Module, arguments: list[Any]) -> None:
        super().prepare(model, arguments)
        subject, names = self._subject, dict[int, list[tuple[str, str]]]()
        for name, tensor in subject.stored.items():
            kind = "weight" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            names.setdefault(id(tensor), []).append((kind, name))
        for tensor in subject.loan.inputs:
            names[id(tensor)] = [("input", self._input_names.get(id(tensor), "an input"))]
        for key, labels in names.items():
            if (narrow := subject.narrow.get(key)) is None or not is_plain(narrow):
                continue
            if labels[0][0] != "input":
                self._stored[narrow.untyped_storage()] = labels
            if narrow.dtype in NARROW and key not in subject.uncounted:
                self._note_cast(narrow, subject.wide[key], labels)

    def _note_cast(self, narrow: Tensor, wide: Tensor, labels: list[tuple[str, str]]) -> None:
        if is_float8(wide):
            return
        casts, is_complex, wide = {}, wide.is_complex(), wide.real
        exact, rounded = sample(wide).float(), sample(narrow).float()
        for kind, name in labels:
            owner = "" if kind == "input" else name.rpartition(".")[0]
            casts[owner] = Site(kind, owner, tensor=name, exact=exact, rounded=rounded)
            casts[owner].drops_imaginary = is_complex
        first = next(iter(casts.values()))
        block = self._shadows.write(narrow, wide, first)[0].block
        block.casts = casts
        if narrow.numel() and not all(map(math.isfinite, narrow.aminmax())):
            first.note_overflow(wide, wide.isfinite() & ~narrow.isfinite())
            block.origin = first if first.overflows else None

    def returned(self, module: str, outputs: list[Tensor]) -> None:
        self.called[module] += 1
        for number, tensor in enumerate(outputs):
            held = self._shadows.find(tensor)
            exact = held.exact if held else tensor
            if tensor.dtype in NARROW:
                self.returns_narrow.add(module)
            if tensor.dtype == torch.float16 and finite_part(exact).abs().max() > _NEAR_F16_MAX:
                self.returns_too_large.add(module)
            if not number:
                call, ours = self._returns[module], widened(sample(exact))
                self._returns[module] += 1
                for theirs in self._reference.samples[module][call : call + 1]:
                    if theirs.shape == ours.shape:
                        apart = distance(ours, widened(theirs))
                        self._partings.append(Parting(module, apart, bool(self.flipped)))

    @property
    def parting(self) -> str | None:
        """The first module whose shadow is off the real f32 run, unless a flip explains that."""
        least = max([_F32_NOISE, *(parting.distance / 10 for parting in self._partings)])
        first = next((parting for parting in self._partings if parting.distance > least), None)
        return first.module if first and not first.follows_flip else None

    def finished(self, outputs: dict[str, Tensor]) -> None:
        self.outputs = {name: self._shadows.find(tensor) for name, tensor in outputs.items()}

    def maker_of(self, output: str) -> Site | None:
        """The last op that did more to an output than copy it."""
        held = self.outputs[output]
        site = held.place.block.writer if held else None
        while site and site.op in ("to_copy", "clone") and site.sources:
            site = site.sources[0]
        return site

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        viewed = op(*args, **kwargs)
        if op is not torch.ops.aten.view.dtype or viewed.dtype == args[0].dtype:
            return viewed
        if args[0].is_floating_point():
            held = self._shadows.find(args[0])
            kept = held and held._replace(exact=held.exact.clone())
            self._bits = args[0].detach().clone(), kept
        elif self._bits and viewed.is_floating_point() and viewed.shape == self._bits[0].shape:
            source, held = self._bits
            if distance(viewed.float(), source.float()) < _HAND_CAST_ERROR:
                call = Call(torch.ops.aten.clone.default, (source,), {})
                call.name = "bit-cast"
                self._record(call, [source], [held], [viewed])
        return viewed

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in op.tags or "empty" in op.__name__:
            return op(*args, **kwargs)
        call, written = Call(op, args, kwargs), written_tensors(op, args, kwargs)
        inputs = [as_real(tensor.detach()) for tensor in tensors_in((args, kwargs))]
        held = [self._shadows.find(tensor) for tensor in inputs]
        storages = [tensor.untyped_storage() if is_plain(tensor) else None for tensor in inputs]
        for storage in storages:
            if storage is not None and (decider := self._deciders.get(storage)):
                self.flipped[decider] = None
        changing = [tensor.untyped_storage() for tensor in written if is_plain(tensor)]
        inputs = [t.clone() if s in changing else t for t, s in zip(inputs, storages, strict=True)]

        returned = super().compute(op, args, kwargs)

        results = [tensor.detach() for tensor in results_of(returned, written)]
        is_alias = not written and all(
            is_plain(tensor) and tensor.untyped_storage() in storages for tensor in results
        )
        if is_alias or not (any(held) or any(t.dtype in NARROW for t in (*inputs, *results))):
            return returned
        labels = self._stored.get(storages[0]) if call.name == "to_copy" else None
        if labels and not held[0] and results[0].dtype in NARROW and inputs[0].is_floating_point():
            # Autocast casts a weight where it is used.
            self._note_cast(results[0], inputs[0], labels)
            return returned
        if _is_overflow_guard(call, args):
            call.function = _unchanged
        self._record(call, inputs, held, results)
        return returned

    def _record(
        self, call: Call, inputs: list[Tensor], held: list[Shadowed | None], results: list[Tensor]
    ) -> None:
        site = self.site(call.name)
        site.is_random = call.is_draw
        measurement = Measurement(site, call, inputs, held, self._cast_sites(site, held))
        self.sites.append(site)
        # A sparse tensor has no shadow, so its own error is lost.
        site.is_gap = any(t.dtype in NARROW and not is_plain(t) for t in (*inputs, *results))
        try:
            self._measure(site, call, measurement, results)
        except Exception:  # Any op may be met, and each refuses in a way of its own.
            site.is_gap = True
            for tensor in results:
                self._shadows.forget(tensor)

    def _measure(
        self, site: Site, call: Call, measurement: Measurement, results: list[Tensor]
    ) -> None:
        versions = measurement.versions(results)
        measured = []
        for number, (tensor, exact) in enumerate(zip(results, versions.shadow, strict=True)):
            if not tensor.is_floating_point():
                self._note_decisions(site, tensor, exact)
            elif is_plain(tensor) and tensor.numel() and tensor.shape == exact.shape:
                measured.append((number, tensor, measurement.measure(number, tensor, versions)))
        if not measured:
            return
        operands, midpoint = measurement.operands(self._stored)
        if measurement.spoiled is not None:
            self.spoiled[site] = measurement.questions(operands)
        step = Step(site, call, [], operands, midpoint)
        for number, tensor, (errors, lost, origin) in measured:
            exact = versions.shadow[number]
            carried = finite_part(versions.carried[number] - exact) if measurement.is_far else None
            place, is_new = self._shadows.write(tensor, exact, site)
            place.block.origin = origin or place.block.origin
            step.results.append(Result(number, place, is_new, errors, lost, carried))
        self.steps.append(step)

    def _cast_sites(self, user: Site, held: list[Shadowed | None]) -> list[Site | None]:
        """A tied weight's cast is charged to the owner that uses it."""
        sites: list[Site | None] = []
        for shadowed in held:
            casts = shadowed.place.block.casts if shadowed else {}
            site = casts.get(user.module) or next(iter(casts.values()), None)
            if site and not site.file:
                site.file, site.line = user.file, user.line
                site.module = user.module if site.op == "input" else site.module
                self.sites.append(site)
            sites.append(site)
        return sites

    def _note_decisions(self, site: Site, taken: Tensor, exact: Tensor) -> None:
        if not is_plain(taken) or site.op.startswith(("isinf", "isnan")) or "rnn" in site.op:
            return
        if taken.shape != exact.shape:
            site.flips, site.decisions = abs(taken.numel() - exact.numel()), taken.numel()
        elif site.op == "topk" and taken.dim():
            # The order of the chosen ones seldom matters.
            differs = (taken.sort().values != exact.sort().values).any(-1)
            site.flips, site.decisions = int(differs.sum()), differs.numel()
        else:
            site.flips, site.decisions = int((taken != exact).sum()), taken.numel()
        if site.flips:
            self._deciders[taken.untyped_storage()] = site
