"""Traces one call of a model: the f32 run, the recorded run, the way back, and the remedy."""

import linecache
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from bf16cli.errors import InputError
from bf16cli.host import Host
from bf16cli.records.common import Finding
from bf16cli.records.trace import (
    CastShare,
    Culprit,
    LineShare,
    ModuleShare,
    OutputError,
    Remedy,
    TraceRecord,
)
from bf16cli.tracing import blame, budget, findings
from bf16cli.tracing.blame import grouped, leading, share_of
from bf16cli.tracing.outputs import MANY_VALUES, Target, choose_target
from bf16cli.tracing.recorder import Recorder
from bf16cli.tracing.remedy import find_remedy
from bf16cli.tracing.runs import ReferenceRun, Run
from bf16cli.tracing.shares import Sweep, dot
from bf16cli.tracing.subject import Subject
from bf16cli.tracing.tape import Site
from bf16cli.tracing.values import NARROW

_DTYPES = {name: dtype for dtype, name in NARROW.items()}
# Shares that add up to within this of 1 explain the error.
_CLOSE = 0.3
# Flipped decisions and hidden overflows are reported from this share on.
_NOTABLE = 0.02
# A lone dot product may land near 0 by chance, which makes its relative error this much larger.
_CHANCE_OF_SMALL = 10


def _failure(where: str, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(f"The model fails {where}.", f"{type(error).__name__}: {cause}")


def _reference(subject: Subject, host: Host) -> tuple[ReferenceRun, dict[str, Tensor]]:
    host.progress("running in f32", 0, None)
    run = ReferenceRun(subject.device.type)
    try:
        return run, subject.run(run, in_f32=True)
    except Exception as error:
        if subject.own_dtype is None:
            raise
        failure = error
    # If it fails as it is too, that error is the one to see.
    subject.run(Run())
    raise _failure("in f32, so there is nothing to compare it with", failure) from failure


def _record(
    subject: Subject, reference: ReferenceRun, name: str, host: Host
) -> tuple[Recorder, dict[str, Tensor]]:
    tape, calls = Recorder(subject, reference), iter(range(1 << 62))
    total = reference.module_calls + 1
    tape.on_module = lambda: host.progress(f"recording in {name}", min(next(calls), total), total)
    try:
        return tape, subject.run(tape)
    except Exception as error:
        failure = error
    try:
        subject.run(Run())
    except Exception as error:
        raise _failure(f"in {name}, though it runs in f32", error) from error
    raise _failure("while it is recorded, though it runs otherwise", failure) from failure


def _sweep(tape: Recorder, sweep: Sweep, host: Host) -> None:
    total = len(tape.steps)
    while tape.steps:
        host.progress("sharing out the error", total - len(tape.steps), total)
        sweep.undo(tape.steps.pop())


def _share_finite(tape: Recorder, target: Target, values: Tensor, host: Host) -> None:
    output, direction, sweep = tape.outputs[target.name], target.direction(values), Sweep()
    if output and output.place.block.casts:
        output.place.block.writer.share += dot(direction, values - output.exact)
    elif output:
        sweep.add(output.place, direction)
    _sweep(tape, sweep, host)
    # The shadows follow the narrow run's decisions, so the rest of the way is those that flipped.
    rest = dot(direction, (output.exact if output else values) - target.reference)
    flips = sum(site.flips for site in tape.flipped)
    if flips and tape.parting is None:
        for site in tape.flipped:
            site.share += rest * site.flips / flips


def _share_not_finite(tape: Recorder, origin: Site, host: Host) -> None:
    """An overflow has all the blame. A 0/0 or a log(0) passes it on to who spoiled its input."""
    sweep = Sweep()
    for operand, direction in tape.spoiled.get(origin, ()):
        sweep.pass_on(operand, direction)
    steps = [step.site for step in tape.steps]
    del tape.steps[steps.index(origin) if origin in tape.spoiled else 0 :]
    _sweep(tape, sweep, host)
    if not share_of(tape.sites):
        origin.share = 1.0


def _text(site: Site) -> str:
    return linecache.getline(site.file or "", site.line or 0).strip()


def _culprit(site: Site, finding: Finding) -> Culprit:
    op = f"{site.op} cast" if site.tensor else site.op
    return Culprit(site.module, op, site.file, site.line, finding.message, _text(site))


def _lines(sites: Sequence[Site]) -> list[LineShare]:
    lines = grouped((site for site in sites if not site.tensor), lambda s: (s.file, s.line))
    return [
        LineShare(*place, leading(group)[0].op, share_of(group), _text(group[0]))
        for place, group in lines.items()
        if share_of(group)
    ]


class _Inquiry:
    """Finds the culprit, the findings and the remedy, once the shares are known."""

    def __init__(
        self, subject: Subject, tape: Recorder, target: Target, error: float, dtype: Any
    ) -> None:
        self._subject, self._tape, self._target = subject, tape, target
        self._error, self._dtype = error, dtype
        self._roundings = target.relative(error) / blame.rounding_error(dtype)
        if (last := tape.maker_of(target.name)) and last.op in ("mm", "addmm", "mv", "dot"):
            self._roundings /= 1 + _CHANCE_OF_SMALL / target.reference.numel()
        self.culprit: Culprit | None = None
        self.remedy: Remedy | None = None
        self.findings: list[Finding] = []

    def _scene(self, calls: Sequence[Site]) -> findings.Scene:
        # A model may use the other narrow format in places.
        dtype = calls[0].dtype if calls[0].dtype in NARROW else self._dtype
        return findings.Scene(calls, self._tape.sites, dtype)

    def _try(self, modules: Sequence[str]) -> Remedy | None:
        arguments = self._subject, self._tape, self._target, self._error
        # Where the suspects hold less, a wider remedy would only remove ordinary rounding.
        share = share_of(site for site in self._tape.sites if site.module in modules)
        return find_remedy(*arguments, modules, self._dtype, may_widen=share >= 0.5)

    def _add(self, finding: Finding | None) -> None:
        if finding and all(finding.id != other.id for other in self.findings):
            self.findings.append(finding)

    def _accuse(self, site: Site, finding: Finding) -> None:
        self.culprit = self.culprit or _culprit(site, finding)
        self._add(finding)

    def conduct(self) -> None:
        sites = self._tape.sites
        ranked = blame.suspects(
            sites,
            self._subject.model,
            self._roundings,
            lambda calls: findings.evidence(self._scene(calls)),
        )
        guilty = blame.accused(ranked)
        # Among many values errors do not cancel by chance, but jumps can make shares do so.
        is_many = self._target.reference.numel() >= MANY_VALUES
        is_erratic = is_many and any(suspect.share < -2 * _CLOSE for suspect in ranked)
        if self._error and (is_erratic or abs(share_of(sites) - 1) > _CLOSE):
            self._follow_unexplained(next(iter(guilty), None), is_erratic)
        elif guilty:
            for suspect in guilty:
                if suspect is guilty[0] or suspect.evidence:
                    calls = leading(suspect.sites)
                    self._accuse(calls[0], findings.reason(self._scene(calls)))
            self.remedy = self._try([name for suspect in guilty for name in suspect.modules])
        self._add_side_findings()

    def _follow_unexplained(self, guilty: blame.Suspect | None, is_erratic: bool) -> None:
        """The shares cannot be trusted, so only a remedy that works convicts."""
        module = self._tape.parting
        finding = findings.unexplained(share_of(self._tape.sites), is_erratic, module)
        own = [site for site in self._tape.sites if site.module == module]
        if own and self._roundings >= blame.HARM and (remedy := self._try([own[0].module])):
            self.remedy = remedy
            self._accuse(own[0], finding)
        elif guilty and (remedy := self._try(guilty.modules)):
            self.remedy, calls = remedy, leading(guilty.sites)
            self._accuse(calls[0], findings.reason(self._scene(calls)))
        self._add(finding)

    def _add_side_findings(self) -> None:
        sites = sorted(self._tape.sites, key=lambda site: -site.share)
        for site in sites:
            if site.overflows and site.share >= _NOTABLE:
                self._add(findings.overflow(self._scene([site])))
        flipped = [site for site in sites if site in self._tape.flipped]
        if share_of(flipped) >= _NOTABLE:
            self._add(findings.flipped_decisions(leading(flipped)))
        # A biased cast is a fault whatever its share, since a longer run adds its errors up.
        hand_casts = [site for site in sites if site.op == "bit-cast" and findings.bias_of(site)]
        if hand_casts and (finding := findings.one_sided(self._scene(hand_casts))):
            if self.culprit is None:
                self.remedy = self._try([site.module for site in hand_casts])
            self._accuse(hand_casts[0], finding)
        self.findings += findings.gaps(sites)
        stored, uncounted = self._subject.stored, self._subject.uncounted
        if names := [name for name, tensor in stored.items() if id(tensor) in uncounted]:
            buffers = [name for name in names if not isinstance(stored[name], torch.nn.Parameter)]
            self._add(findings.uncounted_casts(len(names), buffers, NARROW[self._dtype]))


def _narrow(subject: Subject, reference: ReferenceRun, asked: str | None, host: Host) -> Any:
    """Settles the format, and casts a copy if the model has none of its own."""
    dtype = subject.own_dtype or reference.autocast
    if dtype is None:
        subject.cast(dtype := _DTYPES[asked or "bf16"])
    elif asked and asked != NARROW[dtype]:
        host.note(f"The model runs in {NARROW[dtype]} and is traced so. `dtype` is for f32 models.")
    return dtype


def _explain(subject: Subject, asked: str | None, metric: str | None, host: Host) -> TraceRecord:
    budget.check_weights(subject)
    subject.widen()
    reference, exact = _reference(subject, host)
    dtype = _narrow(subject, reference, asked, host)
    budget.check_tape(subject, reference)
    tape, outputs = _record(subject, reference, NARROW[dtype], host)
    target = choose_target(outputs, exact, metric)
    values = outputs[target.name]
    error, output = target.error(values), tape.outputs[target.name]
    origin = output.place.block.origin if output and math.isinf(error) else None
    if origin:
        _share_not_finite(tape, origin, host)
    elif 0 < error < math.inf:
        _share_finite(tape, target, values, host)
    tape.steps.clear()

    host.progress("trying remedies", 0, None)
    inquiry, sites = _Inquiry(subject, tape, target, error, dtype), tape.sites
    inquiry.conduct()
    if origin:
        inquiry.findings.append(findings.not_finite(origin, int(target.lost(values).sum())))
    modules = grouped(sites, lambda site: site.module)
    casts = grouped((site for site in sites if site.tensor), lambda site: (site.tensor, site.op))
    is_autocast = subject.autocast or (reference.autocast and not subject.own_dtype)
    return TraceRecord(
        model=type(subject.model).__name__,
        dtype=NARROW[dtype],
        mode="autocast" if is_autocast else "stored" if subject.own_dtype else "cast",
        output=target.name,
        ops=sum(not site.tensor for site in sites),
        error=OutputError(target.metric, error),
        explained=share_of(sites) if error else 1.0,
        culprit=inquiry.culprit,
        remedy=inquiry.remedy,
        findings=inquiry.findings,
        modules=[ModuleShare(name, share_of(group)) for name, group in modules.items()],
        lines=_lines(sites),
        casts=[
            CastShare(str(name), kind, share_of(group))
            for (name, kind), group in casts.items()
            if share_of(group)
        ],
        order=tuple(dict.fromkeys(site.module for site in sites)),
    )


def explain(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    dtype: str | None,
    metric: str | None,
    host: Host,
) -> TraceRecord:
    subject = Subject(model, args, kwargs)
    # The subject has noted the caller's modes, and turns them on again for the model alone.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(subject.device.type, enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        return _explain(subject, dtype, metric, host)
