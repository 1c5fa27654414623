"""Finds where a NaN or inf of a replay begins, and whether f32 has it too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.attribution import causes
from bf16cli.commands.trace.attribution.causes import BlamedCalls
from bf16cli.commands.trace.naming import site_text
from bf16cli.commands.trace.record import Phase, RemedyKind
from bf16cli.commands.trace.sites import Site, calls_of_worst_op, current_phase
from bf16cli.commands.trace.watching import diagnosis, lost_zeros
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.replay import ReplayedCall, name_as_in_script
from bf16cli.commands.trace.watching.updates import LostEpsilon
from bf16cli.commands.trace.watching.weights import state_of
from bf16cli.dispatch.op_call import OpCall, results_of, traits, written_tensors
from bf16cli.dispatch.runs import Run
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import (
    NARROW,
    finite_part,
    first_not_finite,
    has_nan_or_inf,
    is_plain,
    tensors_in,
    widened,
)
from bf16cli.errors import InputError
from bf16cli.formats.printing import rough
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding


class Origin(NamedTuple):
    fault: Fault
    in_f32_too: bool | None
    # Whether it came from outside the replay, as in the data.
    was_given: bool = False

    @classmethod
    def at(cls, site: Site, message: str, in_f32_too: bool | None) -> "Origin":
        finding = Finding(Id.NOT_FINITE, 1, message)
        return cls(Fault.at(site, Rank.NOT_FINITE, finding, None), in_f32_too)


def _floats(value: Any) -> list[Tensor]:
    return [t for t in tensors_in(value) if t.dtype in (*NARROW, torch.float32) and is_plain(t)]


def _peak(tensor: Tensor) -> float:
    return float(finite_part(tensor).abs().max()) if tensor.numel() else 0.0


class _Growth(NamedTuple):
    """The backward op that made the largest value grow most, and by what factor."""

    factor: float
    site: Site


class _Inspection(Run):
    """Runs each op just as the script did, and follows each NaN and inf from where it began."""

    def __init__(self) -> None:
        super().__init__()
        self.dtype: Any = None
        # For a NaN or +inf that came from outside the replay, the site is the first that read it.
        self._origins: WeakKeyDictionary[Any, tuple[Site, bool]] = WeakKeyDictionary()
        # The first output that has one, the site, and whether that site only received it.
        self.found: tuple[str, Site, bool] | None = None
        # The first forward op that overflowed to +inf, even if no output shows it.
        self.overflow: Site | None = None
        # The growth behind the values of each gradient, and by its line, of each that overflowed.
        self._growths: WeakKeyDictionary[Any, _Growth] = WeakKeyDictionary()
        self.growths_before: dict[Place, _Growth] = {}

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits(op).makes_no_values:
            return op(*args, **kwargs)
        inputs, written = _floats((args, kwargs)), written_tensors(op, args, kwargs)
        # An op that fills a tensor does not read it. And -inf may be a mask, so it spoils nothing.
        is_filling = traits(op).is_draw or traits(op).name in ("fill", "zero", "copy")
        spoiled = [tensor for tensor in inputs[is_filling:] if has_nan_or_inf(tensor)]
        returned = op(*args, **kwargs)
        for tensor in _floats(results_of(returned, written)):
            self.dtype = tensor.dtype if tensor.dtype in NARROW else self.dtype
            is_finite = bool(tensor.isfinite().all())
            if current_phase() is Phase.BACKWARD and not (spoiled or written):
                self._note_growth(op, inputs, tensor, is_finite)
            if is_finite:
                continue
            sources = spoiled if spoiled or tensor.isnan().any() else inputs
            known = (self._origins.get(source.untyped_storage()) for source in sources)
            if not (origin := next(filter(None, known), None)):
                site = Site(
                    *self.locate(traits(op).name), dtype=tensor.dtype, phase=current_phase()
                )
                origin = name_as_in_script(site), bool(spoiled)
                if not (spoiled or written or self.overflow) and site.phase is Phase.FORWARD:
                    self._note_overflow(site, op, args, kwargs, tensor)
            self._origins[tensor.untyped_storage()] = origin
        return returned

    def _note_growth(self, op: Any, inputs: list[Tensor], result: Tensor, is_finite: bool) -> None:
        if not inputs or not (before := _peak(largest := max(inputs, key=_peak))):
            return
        site = name_as_in_script(Site(*self.locate(traits(op).name), phase=Phase.BACKWARD))
        earlier = self._growths.get(largest.untyped_storage())
        peak = _peak(result) if is_finite else torch.finfo(result.dtype).max
        # A sum over a batch grows by right, and so does a loss that is scaled.
        own = _Growth(peak / before if traits(op).is_pointwise and not site.is_outside else 1, site)
        most = earlier if earlier and earlier.factor > own.factor else own
        self._growths[result.untyped_storage()] = most
        if not is_finite and most is not own:
            self.growths_before.setdefault((site.file, site.line), most)

    def _note_overflow(self, site: Site, op: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if result.dtype in NARROW and result.isposinf().any():
            values = [widened(tensor) for tensor in tensors_in((args, kwargs))]
            wide = OpCall(op, args, kwargs, torch.float32).repeat(values)[0]
            if wide.shape == result.shape:
                site.note_overflow(wide, result.isposinf() & wide.isfinite())
                self.overflow = site if site.overflows else None

    def finish(self, outputs: Mapping[str, Tensor]) -> None:
        for name, tensor in outputs.items():
            origin = self._origins.get(tensor.untyped_storage())
            if origin and not self.found and not tensor.isfinite().all():
                self.found = name, *origin


def _overflow_at(blamed: BlamedCalls) -> Origin | None:
    if overflow := causes.overflow(blamed):
        remedy = diagnosis.remedy_for(blamed, overflow)
        return Origin(Fault.at(blamed.site, Rank.NOT_FINITE, overflow, remedy), False)
    return None


def _overflow_and(site: Site, effect: str, remedy: RemedyKind) -> Origin:
    cause = causes.overflow(BlamedCalls([site], [site], site.dtype))
    assert cause is not None
    cause = replace(cause, message=f"{cause.message} {effect}")
    return Origin(Fault.at(site, Rank.NOT_FINITE, cause, remedy), False)


def before_update(site: Site, target: str) -> Origin:
    """For an overflow after the backward pass, from which `target` was then computed."""
    return _overflow_and(site, f"The {target} are then computed from that inf.", RemedyKind.BF16)


def in_stored_value(site: Site) -> Origin:
    effect = "The inf stays in a value that is kept from call to call."
    return _overflow_and(site, effect, RemedyKind.F32_TOTAL)


def _at_the_growth(origin: Origin, growth: _Growth | None) -> Origin:
    """The op that overflows may be innocent, if an earlier one made the gradient large."""
    fault = origin.fault
    if not growth or growth.factor < thresholds.MIN_GRADIENT_GROWTH:
        return origin
    lead = f"The gradient grows {growth.factor:,.0f} times larger at {site_text(growth.site)}."
    cause = replace(fault.finding, message=f"{lead} {fault.finding.message}")
    return Origin(Fault.at(growth.site, fault.rank, cause, fault.remedy), False)


def _vanished(blamed: BlamedCalls) -> Finding | None:
    """A single value that underflows is enough to make a 0/0 or a log(0)."""
    site = blamed.site
    if (
        site.exact is None
        or not (lost := site.exact[(site.rounded == 0) & (site.exact != 0)]).numel()
    ):
        return None
    size = f"{rough(float(lost.abs().max()))} is 0 in {blamed.format}"
    if site.op == "add":
        message = f"The eps of {site_text(site)} guards nothing: {size}."
        return Finding(Id.EPSILON_UNDERFLOW, len(lost), message)
    return Finding(Id.UNDERFLOW, len(lost), f"Underflow at {site_text(site)}: {size}.")


def find_origin(traced: ReplayedCall) -> Origin | None:
    """Where the NaN or inf of the first output that has one begins. None if the replay has none."""
    inspection = _Inspection()
    traced.run_following(inspection)
    if inspection.found is None:
        return None
    name, site, was_given = inspection.found
    traced = traced.changed(only=name)
    if was_given:
        message = f"There is a NaN or inf already in what {site_text(site)} is given."
        is_narrow = any(t.dtype in NARROW and has_nan_or_inf(t) for t in _floats(traced.tensors))
        return Origin.at(site, message, None if is_narrow else True)._replace(was_given=True)
    lead = f"The first NaN or inf comes from {site_text(site)}"
    try:
        reference = diagnosis.run_in_f32(traced) if inspection.dtype else None
        if reference is None or not reference.outputs.floats[name].isfinite().all():
            message = f"{lead}. f32 has one too, on the same weights and inputs."
            return Origin.at(site, message, True)
        tape, _ = diagnosis.shared_out(traced, reference, inspection.dtype)
    except InputError as refusal:
        return Origin.at(site, f"{lead}. It was not compared with f32. {refusal.args[0]}", None)
    site = tape.not_finite_origin(name) or site
    if origin := _overflow_at(diagnosis.in_context([site], tape)):
        return _at_the_growth(origin, inspection.growths_before.get((site.file, site.line)))
    lead = f"The first NaN or inf comes from {site_text(site)}, and f32 has none."
    sources = [each for each in tape.sites if each.share > 0 and each is not site]
    if not sources:
        return Origin.at(site, lead, False)
    blamed = diagnosis.in_context(calls_of_worst_op(sources), tape)
    cause = _vanished(blamed) or diagnosis.cause_of(blamed)
    is_vague = cause.id == Id.COARSE_ROUNDING or blamed.site.tensor is not None
    if is_vague and (difference := lost_zeros.difference_behind(traced)):
        message = (
            f"Cancellation at {site_text(difference)}: its terms round to the same"
            f" {blamed.format} value, so it gives exactly 0 where f32 does not. Compute them in"
            " f32, or add an eps before the root, the log or the division."
        )
        cause = Finding(Id.CANCELLATION, 1, message)
    elif is_vague:
        message = f"It is mostly the rounding of {site_text(blamed.site)} that leads there."
        cause = Finding(Id.NOT_FINITE, 1, message)
    remedy = diagnosis.remedy_for(blamed, cause, site)
    cause = replace(cause, message=f"{lead} {cause.message}")
    return Origin(Fault.at(site, Rank.NOT_FINITE, cause, remedy), False)


def origin_at_any_scale(traced: ReplayedCall) -> Origin | None:
    """What is wrong with a backward pass whatever its loss is scaled by. None if only that is.

    A pass that starts from gradients of 0 cannot overflow, but 0 times inf is still NaN.
    """
    traced, inspection = traced.changed(starts_from_zero=True), _Inspection()
    traced.run_following(inspection)
    if site := inspection.overflow:
        return _overflow_at(BlamedCalls([site], [site], site.dtype))
    return find_origin(traced) if inspection.found else None


def unplaced(what: str, place: Place, is_narrow: bool) -> Origin:
    """For a backward pass that cannot be replayed, or whose replay has no NaN or inf."""
    site = Site("backward", "", *place, phase=Phase.BACKWARD, is_outside=True)
    message = (
        f"There is a NaN or inf in the {what} of this backward pass, and no replay shows where it"
        " began. It may come from a hook, another rank, or a sum over several passes."
    )
    return Origin.at(site, message, None if is_narrow else True)


def _step_at(place: Place) -> Site:
    return Site("step", "", *place, phase=Phase.UPDATE, is_outside=True)


def skipped_steps(skipped: int, count: int, place: Place) -> Fault:
    message = (
        f"{skipped:,} of {count:,} steps are skipped for a NaN or inf in the scaled gradients,"
        " and the loss scale does not fall far enough to end that."
    )
    finding = Finding(Id.SKIPPED_STEPS, skipped, message)
    return Fault.at(_step_at(place), Rank.NO_PROGRESS, finding, RemedyKind.BF16)


def lost_epsilon(lost: LostEpsilon, place: Place) -> Fault:
    limits = torch.finfo(lost.dtype)
    message = (
        f"The update's eps of {rough(lost.value)} is 0 in {NARROW[lost.dtype]}, whose smallest"
        f" number is {rough(limits.smallest_normal * limits.eps)}. So it divides by 0 wherever a"
        " squared gradient underflows too."
    )
    finding = Finding(Id.EPSILON_UNDERFLOW, 1, message)
    return Fault.at(_step_at(place), Rank.LOST_EPSILON, finding, RemedyKind.F32_WEIGHTS)


def in_update(
    bad: Tensor,
    weights: Mapping[str, Tensor],
    optimizer: Any,
    lost: LostEpsilon | None,
    place: Place,
    is_narrow: bool,
) -> Origin:
    """`bad` is a weight or a moment that an update has left with a NaN or inf.

    To replay an update would take a copy of every weight and moment at every step. So the cause is
    read from what the update left behind.
    """
    states = ((name, weight, state_of(optimizer, weight)) for name, weight in weights.items())
    name, weight, state = next(
        each for each in states if any(bad is tensor for tensor in (each[1], *each[2].values()))
    )
    site = _step_at(place)
    if first_not_finite([weight.grad]) is not None:
        message = (
            f"The gradient of {name} has a NaN or inf when the weight is updated. It came after"
            " the backward pass, as from clipping, or from one that was not seen."
        )
        return Origin.at(site, message, None if is_narrow else True)
    overflowed = [k for k, t in state.items() if t.dtype == torch.float16 and t.isinf().any()]
    if bad.dtype == torch.float16 and (overflowed or (not lost and not bad.isnan().any())):
        what = f"{overflowed[0]} of {name}" if overflowed else name
        message = f"The update takes {what} past 65,504, where f16 ends. Its gradient is finite."
        finding = Finding(Id.OVERFLOW, 1, message)
        return Origin(Fault.at(site, Rank.NOT_FINITE, finding, RemedyKind.F32_WEIGHTS), False)
    lead = f"The update puts a NaN or inf in {name}, whose gradient is finite."
    if lost and lost.dtype == bad.dtype:
        cause = lost_epsilon(lost, place).finding
        cause = replace(cause, message=f"{lead} {cause.message}")
        return Origin(Fault.at(site, Rank.NOT_FINITE, cause, RemedyKind.F32_WEIGHTS), False)
    is_in_f32 = all(tensor.dtype not in NARROW for tensor in (weight, *state.values()))
    return Origin.at(site, lead + " All of it is in f32." * is_in_f32, True if is_in_f32 else None)
