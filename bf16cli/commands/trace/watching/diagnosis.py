"""Finds who is to blame for a replayed value that is far from its shadow.

It uses the tape, the shares and the causes of a model call. But a correct gradient is often far
off too, because it is a small difference of large terms. So a line is blamed only for a cause that
can be named, and never for the plain rounding of a layer.
"""

from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution import causes
from bf16cli.commands.trace.attribution.causes import BlamedCalls
from bf16cli.commands.trace.attribution.reliability import PRODUCTS
from bf16cli.commands.trace.attribution.shares import assign_shares
from bf16cli.commands.trace.measurement import memory
from bf16cli.commands.trace.measurement.outputs import MeasuredOutput
from bf16cli.commands.trace.measurement.runs import ReferenceRun
from bf16cli.commands.trace.record import Phase, Remedy, RemedyKind, remedy_of_kind
from bf16cli.commands.trace.recording.module_outputs import ModuleOutputs
from bf16cli.commands.trace.recording.recorder import Recorder
from bf16cli.commands.trace.recording.tape import Tape
from bf16cli.commands.trace.sites import Site, calls_of_worst_op, grouped, share_of
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.replay import ReplayedCall, name_as_in_script
from bf16cli.dispatch.shadow_run import ShadowRun
from bf16cli.dispatch.values import NARROW
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter

# What correct code does not do, whatever the value that it computes.
DEFECTS = (Id.OVERFLOW, Id.UNDERFLOW, Id.STALLED_SUM, Id.COLLIDING_INTEGERS)
_ENLARGING = (Id.CANCELLATION, Id.AMPLIFIED_ROUNDING)
# What any loss has once it is near 0, and is a fault before that.
OF_A_LOSS = (Id.SATURATED_PROBABILITY, *_ENLARGING)


def run_in_f32(traced: ReplayedCall) -> ReferenceRun:
    reference = ReferenceRun(traced.device.type, follows_modules=False)
    memory.check_weights(traced)
    traced.widen()
    try:
        reference.outputs = traced.run(reference)
    finally:
        # Both runs have the same weights, so their cast is no part of the error.
        traced.wide.clear()
    return reference


def shared_out(traced: ReplayedCall, reference: ReferenceRun, dtype: Any) -> tuple[Tape, Tensor]:
    """The tape, on which each site has its share of the one output's error, and that output."""
    memory.check_tape(traced, reference.op_count, reference.result_bytes)
    tape = Tape(dtype, ModuleOutputs({}))
    outputs = traced.run_following(ShadowRun(traced, Recorder(tape, Reporter(), 0)))
    ((name, values),) = outputs.floats.items()
    shadow = tape.outputs[name]
    target = MeasuredOutput(name, "l2", shadow.values.clone() if shadow else values)
    assign_shares(tape, target, values, target.error(values), Reporter())
    for site in tape.sites:
        name_as_in_script(site)
    return tape, values


def in_context(calls: list[Site], tape: Tape) -> BlamedCalls:
    dtype = calls[0].dtype if calls[0].dtype in NARROW else tape.dtype
    return BlamedCalls(calls, tape.sites, dtype)


def cause_of(blamed: BlamedCalls) -> Finding:
    """Two causes matter only to a loss or a gradient, and so are not tried for a model's output."""
    found = causes.saturated_probability(blamed) or causes.stalled_scatter(blamed)
    return found or causes.cause_of(blamed)


def remedy_for(blamed: BlamedCalls, cause: Finding, *more: Site) -> Remedy | RemedyKind:
    """`more` has later sites that must be in f32 too."""
    site = blamed.site
    # No scale of the loss reaches a forward value, though only the backward pass shows its fault.
    shows_later = site.phase is Phase.FORWARD and any(s.phase is Phase.BACKWARD for s in more)
    if (
        cause.id in (Id.OVERFLOW, Id.UNDERFLOW)
        and blamed.dtype == torch.float16
        and not shows_later
    ):
        return RemedyKind.BF16
    if site.op.startswith(("embedding", "native_layer_norm_backward")):
        return RemedyKind.F32_WEIGHTS
    path, gain = causes.amplifier(blamed)
    sites = [*(path if gain >= thresholds.AMPLIFYING_GAIN else [site]), *more]
    lines = {(s.file, s.line): None for s in sites if s.file and s.line and s.dtype in NARROW}
    return remedy_of_kind(RemedyKind.F32_LINES, list(lines))


def _suspects(tape: Tape) -> list[BlamedCalls]:
    """The lines that hold enough of the error. A gradient underflows at many, so those add up."""
    sites = [site for site in tape.sites if site.share and not site.tensor]
    by_line = grouped(sites, lambda site: (site.file, site.line, site.phase)).values()
    lines = [(share_of(group), in_context(calls_of_worst_op(group), tape)) for group in by_line]
    underflowing = [(share, blamed) for share, blamed in lines if causes.underflow(blamed)]
    least = thresholds.MIN_SHARE_WITH_CAUSE
    found = [blamed for share, blamed in lines if share >= least]
    if sum(share for share, _ in underflowing) >= least:
        found.append(underflowing[0][1])
    return found


def _is_after_the_layers(site: Site, tape: Tape) -> bool:
    """The layers' own errors are judged by the trace of the model call."""
    if site.phase is not Phase.FORWARD or (site.op in PRODUCTS and not _has_offset(site)):
        return False
    later = (s for s in tape.sites[tape.sites.index(site) + 1 :] if s.phase is Phase.FORWARD)
    return site.is_outside or not any(each.op in PRODUCTS for each in later)


def _has_offset(site: Site) -> bool:
    """Whether its values share a part so large that their rounding is gross beside the rest."""
    if site.exact is None or site.exact.numel() < thresholds.FEW_VALUES:
        return False
    return bool(site.exact.mean().abs() >= thresholds.GROSS_ROUNDINGS * site.exact.std())


def _is_no_chance(blamed: BlamedCalls, values: Tensor) -> bool:
    """A few values may lie near 0 by chance, unless the terms that make them cancel as well.

    A softmax enlarges the rounding of any large scores, and so not by chance.
    The difference between a tensor and its own cast is how a script measures a rounding.
    """
    if values.numel() >= thresholds.FEW_VALUES:
        return True
    path, gain = causes.amplifier(blamed)
    if gain >= thresholds.AMPLIFYING_GAIN and path[-1].op == "softmax":
        return True
    with_many = [site for site in blamed.sites if not site.has_few_values]
    gain = causes.amplifier(replace(blamed, sites=with_many))[1]
    return blamed.site.op != "to_copy" and gain >= thresholds.AMPLIFYING_GAIN


def blame_error(
    traced: ReplayedCall,
    name: str,
    dtype: Any,
    effect: str,
    rank: Rank,
    wanted: Container[Id] = (*DEFECTS, *OF_A_LOSS),
) -> Fault | None:
    """`effect` is a sentence that says how far off the output `name` is. `wanted` are causes."""
    traced = traced.changed(only=name)
    tape, values = shared_out(traced, run_in_f32(traced), dtype)
    for blamed in _suspects(tape):
        site, cause = blamed.site, cause_of(blamed)
        may_be_enlarged = _is_after_the_layers(site, tape) and _is_no_chance(blamed, values)
        if cause.id in wanted and (may_be_enlarged or cause.id not in _ENLARGING):
            cause = replace(cause, message=f"{effect} {cause.message}")
            return Fault.at(site, rank, cause, remedy_for(blamed, cause))
    return None
