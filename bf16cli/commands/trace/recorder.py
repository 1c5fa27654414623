"""Records a narrow run, and makes every op again in f32 beside it.

An op is made on the shadows of its arguments, which gives the shadow of its result. It is also
made on the arguments themselves, widened, and what the real result differs from that is its own
error. Integer results have no shadow, so both runs take the narrow run's decisions.
"""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace.calls import Call, results_of, traits, written_tensors
from bf16cli.commands.trace.local_error import Measurement
from bf16cli.commands.trace.returns import Returns
from bf16cli.commands.trace.runs import ReferenceRun, Run
from bf16cli.commands.trace.shadow import Shadowed, Shadows
from bf16cli.commands.trace.tape import Operand, Result, Site, Step
from bf16cli.commands.trace.traced_call import Subject
from bf16cli.commands.trace.values import (
    NARROW,
    NEAR_F16_MAX,
    as_real,
    distance,
    is_float8,
    is_plain,
    sample,
    tensors_in,
)

# Bits that are read back within this distance of their source are a cast made by bit operations.
_BIT_CAST_ERROR = 0.2


def _is_overflow_guard(call: Call, args: tuple[Any, ...]) -> bool:
    """A clamp to the range of f16, which the model would not make in f32."""
    if not call.name.startswith("clamp") or args[0].dtype != torch.float16:
        return False
    bounds = [torch.as_tensor(bound) for bound in args[1:] if bound is not None]
    return all(bound.abs().min() >= NEAR_F16_MAX for bound in bounds)


def _unchanged(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values.clone()


class Recorder(Run):
    def __init__(self, subject: Subject, reference: ReferenceRun, dtype: Any) -> None:
        super().__init__()
        self._subject, self.dtype = subject, dtype
        self._shadows = Shadows()
        # The kind and the name of each weight and buffer, by its storage. A tied one has several.
        self._stored: dict[Any, list[tuple[str, str]]] = {}
        # The site that made each storage of integers that differ in f32.
        self._deciders: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()
        # The floats that were last viewed as integers, and their shadow.
        self._bits: tuple[Tensor, Shadowed | None] | None = None
        self.steps: list[Step] = []
        self.sites: list[Site] = []
        self.returns = Returns(reference.samples)
        self.outputs: dict[str, Shadowed | None] = {}
        # The sites whose flipped decisions a later op used, as an ordered set.
        self.flipped: dict[Site, None] = {}
        # For an op that made NaN or inf of finite arguments: the slopes to trace those back by.
        self.spoiled: dict[Site, list[tuple[Operand, Tensor]]] = {}

    def prepare(self, model: torch.nn.Module) -> None:
        super().prepare(model)
        subject = self._subject
        names: dict[int, list[tuple[str, str]]] = {}
        for name, tensor in subject.stored.items():
            kind = "weight" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            names.setdefault(id(tensor), []).append((kind, name))
        for tensor in subject.loan.inputs:
            names[id(tensor)] = [("input", subject.input_names.get(id(tensor), ["an input"])[0])]
        for key, labels in names.items():
            if (narrow := subject.narrow.get(key)) is None or not is_plain(narrow):
                continue
            if all(kind != "input" for kind, _ in labels):
                self._stored[narrow.untyped_storage()] = labels
            if narrow.dtype in NARROW and key not in subject.uncounted:
                self._note_cast(narrow, subject.wide[key], labels)

    def _note_cast(self, narrow: Tensor, wide: Tensor, labels: list[tuple[str, str]]) -> None:
        if is_float8(wide):
            return
        is_complex, wide = wide.is_complex(), wide.real
        exact, rounded = sample(wide).float(), sample(narrow).float()
        casts = {}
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
        shadows = [held.exact if (held := self._shadows.find(t)) else t for t in outputs]
        self.returns.add(module, outputs, shadows, follows_flip=bool(self.flipped))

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
        """Floats that are viewed as integers and then as floats again may have been rounded."""
        viewed = op(*args, **kwargs)
        if op is not torch.ops.aten.view.dtype or viewed.dtype == args[0].dtype:
            return viewed
        if args[0].is_floating_point():
            held = self._shadows.find(args[0])
            kept = held and held._replace(exact=held.exact.clone())
            self._bits = args[0].detach().clone(), kept
        elif self._bits and viewed.is_floating_point() and viewed.shape == self._bits[0].shape:
            source, held = self._bits
            if distance(viewed.float(), source.float()) < _BIT_CAST_ERROR:
                call = Call(torch.ops.aten.clone.default, (source,), {})
                call.name = "bit-cast"
                self._record(call, [source], [held], [viewed])
        return viewed

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits(op).makes_no_values:
            return op(*args, **kwargs)
        call, written = Call(op, args, kwargs), written_tensors(op, args, kwargs)
        inputs = [as_real(tensor.detach()) for tensor in tensors_in((args, kwargs))]
        held = [self._shadows.find(tensor) for tensor in inputs]
        storages = [tensor.untyped_storage() if is_plain(tensor) else None for tensor in inputs]
        for storage in storages:
            if storage is not None and (decider := self._deciders.get(storage)):
                self.flipped[decider] = None
        # The op's own error is measured on the arguments as they were before it wrote to them.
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
        site.is_random = call.traits.is_draw
        measurement = Measurement(
            site, call, inputs, held, self._cast_sites(site, held), self.dtype
        )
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
            self.spoiled[site] = measurement.spoiling_slopes(operands)
        step = Step(site, call, [], operands, midpoint)
        for number, tensor, (errors, lost, origin) in measured:
            carried = measurement.carried(number, versions)
            if carried is not None and (jumps := measurement.jumps(carried)) is not None:
                errors.append((self._jump_site(site, jumps), carried * jumps))
                carried = carried.masked_fill(jumps, 0)
            place, is_new = self._shadows.write(tensor, versions.shadow[number], site)
            place.block.origin = origin or place.block.origin
            step.results.append(Result(number, place, is_new, errors, lost, carried))
        self.steps.append(step)

    def _jump_site(self, call: Site, jumps: Tensor) -> Site:
        site = Site(call.op, call.module, call.file, call.line, is_jump=True)
        site.flips, site.decisions = int(jumps.sum()), jumps.numel()
        self.sites.append(site)
        return site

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
        """Counts the integer results that differ in f32. An RNN's are only its workspace."""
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
