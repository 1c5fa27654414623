"""Traces one call of a model: the f32 run, the recorded run, the way back, and the remedy."""

import linecache
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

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
from bf16cli.tracing.failures import model_failure, our_failure
from bf16cli.tracing.outputs import MANY_VALUES, Target, measure_outputs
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
_PRODUCTS = ("mm", "addmm", "bmm", "mv", "addmv", "dot", "convolution")
# A sum that enlarges the relative error this many times has landed near 0.
_NEAR_ZERO = 2
# A plain rounding that does less harm than this is a fault only if a remedy halves the error.
_GROSS = 4 * blame.HARM


def _reference(subject: Subject, host: Host) -> tuple[ReferenceRun, dict[str, Tensor]]:
    host.progress("running in f32", 0, None)
    run = ReferenceRun(subject.device.type)
    try:
        return run, subject.run(run, in_f32=True)
    except Exception as error:
        failure = error
    # If it fails as it is too, that error is the one to see.
    subject.run(Run())
    if subject.own_dtype is None:
        raise our_failure(failure) from failure
    how = "in f32, so there is nothing to compare it with"
    raise model_failure(subject.model, how, failure) from failure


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
        raise model_failure(subject.model, f"in {name}, though it runs in f32", error) from error
    raise our_failure(failure) from failure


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
    if made_real := [site for site in tape.sites if site.drops_imaginary]:
        # Their shadows have only the real part too.
        for site in made_real:
            site.share += rest / len(made_real)
    elif flips and tape.parting is None:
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


def _last_sums(last: Site | None) -> list[Site]:
    """The sums of many terms from which an output of few values is made."""
    pending, seen = [last] if last else [], dict[Site, None]()
    while pending:
        if (site := pending.pop()) not in seen and site.has_few_values:
            seen[site] = None
            pending += site.sources
    return [site for site in seen if site.op in (*_PRODUCTS, "sum", "mean")]


class _Inquiry:
    """Finds the culprit, the findings and the remedy, once the shares are known."""

    def __init__(
        self, subject: Subject, tape: Recorder, target: Target, error: float, dtype: Any
    ) -> None:
        self._subject, self._tape, self._target = subject, tape, target
        self._error, self._dtype = error, dtype
        self._roundings = target.relative(error) / blame.rounding_error(dtype)
        last, floor = tape.maker_of(target.name), blame.rounding_error(dtype)
        gains = {site: site.gain(floor) for site in _last_sums(last)}
        self._near_zero = {site: gain for site, gain in gains.items() if gain >= _NEAR_ZERO}
        if self._near_zero or (last and last.op in _PRODUCTS):
            self._roundings /= 1 + _CHANCE_OF_SMALL / target.reference.numel()
            self._roundings /= max(self._near_zero.values(), default=1)
        self.culprit: Culprit | None = None
        self.remedy: Remedy | None = None
        self.findings: list[Finding] = []

    def _scene(self, calls: Sequence[Site]) -> findings.Scene:
        # A model may use the other narrow format in places.
        dtype = calls[0].dtype if calls[0].dtype in NARROW else self._dtype
        return findings.Scene(calls, self._tape.sites, dtype)

    def _try(self, modules: Sequence[str], may_join: bool = False) -> Remedy | None:
        arguments = self._subject, self._tape, self._target, self._error
        # Where the suspects hold less, a wider remedy would only remove ordinary rounding.
        share = share_of(site for site in self._tape.sites if site.module in modules)
        own = grouped((s for s in self._tape.sites if s.module in modules), lambda s: s.module)
        ways = [findings.way_to_amplifier(self._scene(leading(group))) for group in own.values()]
        ways = [way for way in ways if way and may_join]
        return find_remedy(*arguments, modules, ways, self._dtype, may_widen=share >= 0.5)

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
        if redraws := findings.redraws(sites, self._dtype):
            # To the shares, other draws look like a rounding that the random op amplifies.
            drawing = {site.module for site in redraws}
            self._convict([s for s in guilty if self._stands_despite_draws(s, drawing)])
            if not self.culprit and self._roundings >= blame.HARM:
                self._add(findings.other_draws(redraws[0]))
        elif self._error and (is_erratic or abs(share_of(sites) - 1) > _CLOSE):
            self._follow_unexplained(guilty[:1], is_erratic)
        else:
            self._convict(guilty)
        self._add_side_findings()

    def _stands_despite_draws(self, suspect: blame.Suspect, drawing: set[str]) -> bool:
        is_certain = suspect.evidence is blame.Evidence.MALPRACTICE or math.isinf(self._error)
        return is_certain or bool(suspect.evidence and drawing.isdisjoint(suspect.modules))

    def _convict(self, guilty: Sequence[blame.Suspect], needs_remedy: bool = False) -> None:
        if not guilty:
            return
        scenes = [self._scene(leading(s.sites)) for s in guilty if s is guilty[0] or s.evidence]
        # A remedy that has to convict may hold no other module, which could be what mends it.
        remedy = self._try([name for s in guilty for name in s.modules], may_join=not needs_remedy)
        is_slight = not guilty[0].evidence and guilty[0].harm < _GROSS
        is_halved = remedy and remedy.error_after <= self._error / 2
        if is_slight and not is_halved:
            self._convict([s for s in guilty if s.evidence and s.is_heavy], needs_remedy)
            return
        if needs_remedy and not remedy:
            return
        self.remedy = remedy
        for scene in scenes:
            self._accuse(scene.site, findings.reason(scene))

    def _follow_unexplained(self, guilty: Sequence[blame.Suspect], is_erratic: bool) -> None:
        """The shares cannot be trusted, so only a remedy that works convicts."""
        sites, module = self._tape.sites, self._tape.parting
        # After a gap the runs part through no fault of the model.
        module = None if any(site.is_gap for site in sites) else module
        own = [site for site in sites if site.module == module]
        told = partial(findings.unexplained, share_of(sites), is_erratic, module)
        if own and self._roundings >= blame.HARM and (remedy := self._try([own[0].module])):
            self.remedy = remedy
            self._accuse(own[0], told(is_named=True))
        else:
            self._convict(guilty, needs_remedy=True)
        self._accuse_hand_casts()
        self._add(told(is_named=self.culprit is not None))

    def _accuse_hand_casts(self) -> None:
        """A biased cast is a fault whatever its share, since a longer run adds its errors up."""
        sites = sorted(self._tape.sites, key=lambda site: -site.share)
        hand_casts = [site for site in sites if site.op == "bit-cast" and findings.bias_of(site)]
        if hand_casts and (finding := findings.one_sided(self._scene(hand_casts))):
            if self.culprit is None:
                self.remedy = self._try([site.module for site in hand_casts])
            self._accuse(hand_casts[0], finding)

    def _add_side_findings(self) -> None:
        sites = sorted(self._tape.sites, key=lambda site: -site.share)
        for site in sites:
            if site.overflows and site.share >= _NOTABLE:
                self._add(findings.overflow(self._scene([site])))
        flipped = [site for site in sites if site in self._tape.flipped]
        if share_of(flipped) >= _NOTABLE:
            self._add(findings.flipped_decisions(leading(flipped)))
        self._accuse_hand_casts()
        if not self.culprit:
            for site, gain in self._near_zero.items():
                self._add(findings.near_zero(site, gain))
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
    target, errors = measure_outputs(outputs, exact, metric)
    values = outputs[target.name]
    error = next(entry.value for entry in errors if entry.name == target.name)
    output = tape.outputs[target.name]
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
    inquiry.findings += findings.own_casts(reference.own_casts)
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
        outputs=errors,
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
