"""Measures the code between model calls: what it feeds to a model, and what else it computes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.measurement.traced_call import RoundedInput
from bf16cli.commands.trace.naming import site_text
from bf16cli.commands.trace.sites import Site, rounding_error
from bf16cli.commands.trace.watching.diagnosis import blame_error
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.journal import Journal, Value
from bf16cli.commands.trace.watching.not_finite import Origin, find_origin
from bf16cli.commands.trace.watching.replay import OutputGone, Replay, ReplayedCall
from bf16cli.dispatch.listener import ShadowedOp, ShadowListener
from bf16cli.dispatch.op_call import traits
from bf16cli.dispatch.shadow_store import Shadow
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.unpacking import tensors_by_path
from bf16cli.dispatch.values import NARROW, distance, has_nan_or_inf, widened
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import percent


class _WorstLines(ShadowListener):
    """Tags each shadow with its error, and with the line that last doubled that."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.dtype: Any = None

    def on_op(self, op: ShadowedOp) -> None:
        self.dtype = next((t.dtype for t in op.results if t.dtype in NARROW), self.dtype)
        tags = [s.view.storage.tag for s in op.input_shadows if s and s.view.storage.tag]
        before, place = max(tags, key=lambda tag: tag[0], default=(0.0, None))
        for number, (view, _) in op.result_views.items():
            error = distance(op.results[number].float(), op.wide_results[number].float())
            is_own = error >= 2 * before
            view.storage.tag = error, (op.location.file, op.location.line) if is_own else place

    def on_finish(self, shadows: Mapping[str, Shadow | None]) -> None:
        tags = {name: shadow.view.storage.tag for name, shadow in shadows.items() if shadow}
        self.places = {name: tag[1] for name, tag in tags.items() if tag}


def _replayed(journal: Journal, value: Value) -> ReplayedCall:
    tensor, result = value
    last = [result.entry, *filter(None, [journal.writer_of(tensor)])]
    return ReplayedCall(Replay({"value": result}, last))


def _shadow_of(journal: Journal, value: Value, lines: _WorstLines) -> Tensor | None:
    """None if the replay gives other values than the script had, as when an input has changed."""
    with suppress(OutputGone):
        replayed, shadow = _replayed(journal, value).with_shadows(lines)["value"]
        if lines.places and replayed.nan_to_num().equal(widened(value.tensor).nan_to_num()):
            return shadow
    return None


def values_among(journal: Journal, arguments: Any) -> list[Value]:
    """The arguments of a call that the code between calls has made."""
    pairs = ((tensor, journal.result_of(tensor)) for _, tensor in tensors_by_path(arguments, ""))
    return [Value(t, result) for t, result in pairs if result and result.entry.is_op and t.numel()]


def rounded_inputs(journal: Journal, arguments: Any) -> dict[int, RoundedInput]:
    """The narrow arguments of a call that would have other values in f32, by their ids."""
    found = {}
    for tensor, result in values_among(journal, arguments):
        lines = _WorstLines()
        is_rounded = tensor.dtype in NARROW and result.entry.rounds
        if is_rounded and (shadow := _shadow_of(journal, Value(tensor, result), lines)) is not None:
            found[id(tensor)] = RoundedInput(shadow.clone(), lines.places["value"])
    return found


def is_not_finite(tensor: Tensor) -> bool:
    """Among many values, -inf is taken for a mask."""
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        return False
    return has_nan_or_inf(tensor.abs() if tensor.numel() == 1 else tensor)


def origin_of(journal: Journal, value: Value, has_bad_gradients: bool) -> Origin | None:
    """Where a NaN or inf begins, if the code between calls made it. An inf may well be meant."""
    try:
        origin = find_origin(_replayed(journal, value))
    except OutputGone:
        return None
    tensor, entry = value.tensor, value.result.entry
    may_be_new = entry.rounds and not entry.action.is_view and not has_bad_gradients
    if origin is None and may_be_new and has_nan_or_inf(tensor):
        site = Site(traits(entry.action).name, "", *entry.place, is_outside=True)
        message = (
            f"The result of {site_text(site)} has a NaN or inf. What it was computed from"
            " has changed since, so it was not compared with f32."
        )
        return Origin.at(site, message, None)
    is_meant = origin and origin.in_f32_too and not tensor.isnan().any()
    return None if origin is None or origin.was_given or is_meant else origin


def stray_nan(origin: Origin) -> Finding:
    """For one that f32 has too, in a value that is only logged or the like."""
    message = f"{origin.fault.finding.message} No gradient or weight gets it, so it is no fault."
    return Finding(Id.NOT_FINITE, 1, message)


def judge_values(journal: Journal, values: Sequence[Value]) -> Fault | None:
    for value in values:
        lines = _WorstLines()
        if (
            value.tensor.itemsize == 1
            or not value.result.entry.rounds
            or (shadow := _shadow_of(journal, value, lines)) is None
        ):
            continue
        error = distance(widened(value.tensor), shadow)
        if lines.dtype and error >= thresholds.GROSS_ROUNDINGS * rounding_error(lines.dtype):
            effect = f"A value that is computed outside the model is {percent(error)} off."
            traced = _replayed(journal, value)
            if fault := blame_error(traced, "value", lines.dtype, effect, Rank.OUTSIDE_CODE):
                return fault
    return None
