"""Listens to a shadow run of the traced call, and writes each op to a tape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from bf16cli.commands.trace.measurement.runs import ReferenceRun, run_narrow
from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.recording.local_error import OpMeasurement
from bf16cli.commands.trace.recording.module_outputs import ModuleOutputs
from bf16cli.commands.trace.recording.tape import (
    Provenance,
    Tape,
    TapeGap,
    TapeOp,
    TapeOperand,
    TapeResult,
    provenance,
)
from bf16cli.commands.trace.sites import Site, current_phase, sample
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.repeatable_call import TensorLabel
from bf16cli.dispatch.runs import OpLocation
from bf16cli.dispatch.shadow_run import ShadowRun
from bf16cli.dispatch.shadow_store import Shadow, ShadowedStorage
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.dispatch.unseen_kernels import GapInput
from bf16cli.dispatch.values import NARROW, finite_part, is_plain, widened
from bf16cli.reporter import Reporter


def record_tape(
    traced: TracedCall, reference: ReferenceRun, dtype: Any, reporter: Reporter
) -> tuple[Tape, NamedOutputs]:
    """Makes the narrow run, and returns its tape and its outputs."""
    tape = Tape(dtype, ModuleOutputs(reference.samples))
    recorder = Recorder(tape, reporter, reference.module_calls)
    return tape, run_narrow(traced, ShadowRun(traced, recorder), reference, dtype)


class Recorder(ShadowListener):
    """`module_calls` is how many the f32 run made, by which progress is reported."""

    def __init__(self, tape: Tape, reporter: Reporter, module_calls: int) -> None:
        self._tape, self._reporter = tape, reporter
        self._done, self._total = 0, module_calls + 1
        # The site that made each storage of integers that differ in f32.
        self._deciders: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()

    def on_cast(
        self, labels: Sequence[TensorLabel], narrow: Tensor, wide: Tensor, storage: ShadowedStorage
    ) -> None:
        is_complex, wide = wide.is_complex(), wide.real
        exact, rounded = sample(wide).float(), sample(narrow).float()
        casts = {}
        for kind, name in labels:
            owner = "" if kind == "input" else name.rpartition(".")[0]
            casts[owner] = Site(
                kind, owner, tensor=name, exact=exact, rounded=rounded, drops_imaginary=is_complex
            )
        first = next(iter(casts.values()))
        if narrow.numel() and not all(map(math.isfinite, narrow.aminmax())):
            first.note_overflow(wide, wide.isfinite() & ~narrow.isfinite())
        storage.tag = Provenance(first, first if first.overflows else None, casts)

    def on_read(self, storages: Sequence[Any]) -> None:
        for storage in storages:
            if decider := self._deciders.get(storage):
                self._tape.flipped[decider] = None

    def on_op(self, op: ShadowedOp) -> None:
        site = Site(*op.location, is_random=op.call.traits.is_draw, phase=current_phase())
        measurement = OpMeasurement(site, op, self._cast_sites(site, op), self._tape.dtype)
        self._tape.sites.append(site)
        if not op.is_gap:
            try:
                self._record(site, op, measurement)
            except Exception:  # Any op may be met, and each refuses with an error of its own.
                op.is_gap = True
        # A sparse tensor has no shadow, so the error in it is lost.
        is_sparse = any(t.dtype in NARROW and not is_plain(t) for t in (*op.inputs, *op.results))
        site.is_gap = op.is_gap or is_sparse
        if op.is_gap:
            pairs = zip(op.input_shadows, op.inputs, strict=True)
            self._record_gap(site, [GapInput(shadow, real) for shadow, real in pairs if shadow])

    def on_gap(self, location: OpLocation, inputs: Sequence[GapInput]) -> None:
        self._tape.sites.append(site := Site(*location, is_gap=True, phase=current_phase()))
        self._record_gap(site, inputs)

    def _record_gap(self, site: Site, inputs: Sequence[GapInput]) -> None:
        operands, sizes, errors = [], [], []
        for number, (shadow, values) in enumerate(inputs):
            # The cast of a weight or an input is no op of the tape.
            if not provenance(shadow).casts:
                difference = finite_part(widened(values) - shadow.values)
                operands.append(TapeOperand(number, shadow.view, difference))
                sizes.append(float(finite_part(shadow.values).norm()))
                errors.append(float(difference.norm()))
        if any(errors) and any(sizes):
            self._tape.ops.append(TapeGap(site, operands, math.hypot(*errors) / math.hypot(*sizes)))

    def on_module_return(self, module: str, outputs: list[Tensor], shadows: list[Tensor]) -> None:
        tape = self._tape
        tape.module_outputs.add(module, outputs, shadows, follows_flip=bool(tape.flipped))
        task = f"recording in {NARROW[tape.dtype]}"
        self._reporter.progress(task, min(self._done, self._total), self._total)
        self._done += 1

    def on_finish(self, shadows: Mapping[str, Shadow | None]) -> None:
        self._tape.outputs = dict(shadows)

    def _record(self, site: Site, op: ShadowedOp, measurement: OpMeasurement) -> None:
        versions = measurement.versions()
        for tensor, wide in zip(op.results, op.wide_results, strict=True):
            if not tensor.is_floating_point():
                self._count_flips(site, tensor, wide)
        measured = {number: measurement.errors(number, versions) for number in op.result_views}
        if not measured:
            return
        operands, midpoint = measurement.operands()
        if measurement.invalid is not None:
            self._tape.invalid_ops[site] = measurement.gradients_of_invalid(operands)
        results = []
        for number, (errors, not_finite, origin) in measured.items():
            propagated = measurement.propagated(number, versions)
            if propagated is not None and (jumps := measurement.jumps(propagated)) is not None:
                errors.append((self._jump_site(site, jumps), propagated * jumps))
                propagated = propagated.masked_fill(jumps, 0)
            view, is_new = op.result_views[number]
            earlier_origin = None if is_new else view.storage.tag.not_finite_origin
            view.storage.tag = Provenance(site, origin or earlier_origin)
            results.append(TapeResult(number, view, is_new, errors, not_finite, propagated))
        self._tape.ops.append(TapeOp(site, op.call, results, operands, midpoint))

    def _jump_site(self, of: Site, jumps: Tensor) -> Site:
        site = Site(of.op, of.module, of.file, of.line, is_jump=True)
        site.flips, site.decisions = int(jumps.sum()), jumps.numel()
        self._tape.sites.append(site)
        return site

    def _cast_sites(self, user: Site, op: ShadowedOp) -> list[Site | None]:
        """For each input, the site of its cast, or None. A cast is located at its first use.

        A tied weight has a site for each owner, and the one of the module that uses it is taken.
        """
        sites: list[Site | None] = []
        for shadow in op.input_shadows:
            casts = provenance(shadow).casts if shadow else {}
            site = casts.get(user.module) or next(iter(casts.values()), None)
            if site and not site.file:
                site.file, site.line = user.file, user.line
                site.module = user.module if site.op == "input" else site.module
                self._tape.sites.append(site)
            sites.append(site)
        return sites

    def _count_flips(self, site: Site, taken: Tensor, wide: Tensor) -> None:
        """Counts the integer results that differ in f32. An RNN's or an attention's are its own."""
        is_workspace = "rnn" in site.op or "attention" in site.op
        if not is_plain(taken) or site.op.startswith(("isinf", "isnan")) or is_workspace:
            return
        if taken.shape != wide.shape:
            site.flips, site.decisions = abs(taken.numel() - wide.numel()), taken.numel()
        elif site.op == "topk" and taken.dim():
            # The order of the chosen ones seldom matters.
            differs = (taken.sort().values != wide.sort().values).any(-1)
            site.flips, site.decisions = int(differs.sum()), differs.numel()
        else:
            site.flips, site.decisions = int((taken != wide).sum()), taken.numel()
        if site.flips:
            self._deciders[taken.untyped_storage()] = site
