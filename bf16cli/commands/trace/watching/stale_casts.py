"""Finds code that runs on casts of weights from before those weights changed.

Autocast keeps each weight's cast until its outermost block ends. Our own runs cast afresh, so they
would not show this, and their errors would not be the script's.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.naming import place_text
from bf16cli.commands.trace.record import RemedyKind
from bf16cli.commands.trace.sites import Site, sample
from bf16cli.commands.trace.watching.faults import Fault, Rank
from bf16cli.commands.trace.watching.past_call import PastCall
from bf16cli.commands.trace.watching.quiet import unnoticed
from bf16cli.dispatch.autocast_cache import cached_cast, is_inside_autocast, may_be_cached
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import distance, is_plain, tensors_in
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import counted, percent


class StaleCast(NamedTuple):
    weight: Tensor
    # The relative L2 distance of the cast from the weight.
    distance: float
    changed_at: Place


class _Reads(NarrowRun):
    """Notes the storages that a call reads."""

    def __init__(self) -> None:
        super().__init__(follows_modules=False)
        self.storages: set[int] = set()

    def note_reads(self, value: Any) -> None:
        self.storages.update(id(t.untyped_storage()) for t in tensors_in(value) if is_plain(t))


def _used_by(call: PastCall, casts: list[StaleCast]) -> list[StaleCast]:
    """A call may use only a part of its model. If it cannot be run again, it uses them all."""
    with suppress(Exception), unnoticed():
        args, kwargs = call.arguments
        traced, reads = TracedCall(call.model, args, kwargs, call.method), _Reads()
        with shadowing_switches(call.device.type):
            traced.run(reads)
        return [cast for cast in casts if id(cast.weight.untyped_storage()) in reads.storages]
    return casts


class StaleCasts:
    """It looks in autocast's cache only for weights that have changed since the block began."""

    def __init__(self) -> None:
        # By its id, where each weight's values lay when it was last used in the block.
        self._addresses: dict[int, int] = {}
        # By a storage's id, the line that has written to it since its cast was found right.
        self._changes: dict[int, Place] = {}
        # Whether a call has run on stale casts since the last backward pass, and whether ever.
        self.is_in_use = self._was_in_use = False

    def note_changes(self, lines: Mapping[int, Place]) -> None:
        """`lines` has the line that wrote to each storage, by the storage's id."""
        if not is_inside_autocast():
            self._addresses.clear()
            self._changes.clear()
        elif self._addresses:
            self._changes.update(lines)

    def note_step(self, weights: list[Tensor], line: Place) -> None:
        changed = filter(is_plain, weights) if is_inside_autocast() else ()
        self.note_changes({id(weight.untyped_storage()): line for weight in changed})

    def of_call(self, call: PastCall) -> list[StaleCast]:
        if not is_inside_autocast():
            return []
        casts = self.among([*call.model.parameters(), *tensors_in(call.arguments)])
        # One extra run is enough to show that the script has this fault.
        casts = casts if self._was_in_use or not casts else _used_by(call, casts)
        self._was_in_use |= bool(casts)
        self.is_in_use |= bool(casts)
        return casts

    def among(self, tensors: Iterable[Tensor]) -> list[StaleCast]:
        found = []
        for weight in filter(may_be_cached, tensors) if is_inside_autocast() else ():
            if not is_plain(weight):
                continue
            key, address = id(weight.untyped_storage()), weight.data_ptr()
            has_moved = self._addresses.setdefault(id(weight), address) != address
            if not has_moved and key not in self._changes:
                continue
            cast, values = cached_cast(weight), weight.detach()
            if cast is None or cast.equal(values.to(cast.dtype)):
                self._addresses[id(weight)] = address
                self._changes.pop(key, None)
            else:
                error = distance(sample(cast).float(), sample(values))
                found.append(StaleCast(weight, error, self._changes.get(key, (None, None))))
        return found


def fault_of(casts: list[StaleCast], place: Place) -> Fault:
    """`place` is the line that uses them."""
    worst = max(casts, key=lambda cast: cast.distance)
    line = f" at {place_text(*worst.changed_at)}" if worst.changed_at[0] else ""
    message = (
        f"Autocast keeps its casts until its outermost block ends. Here it reuses its casts of"
        f" {counted(len(casts), 'weight')} from before the change{line}, which are up to"
        f" {percent(worst.distance)} off. What runs on such casts is not examined."
    )
    site = Site("to_copy", "", *place, is_outside=True)
    finding = Finding(Id.STALE_CAST, len(casts), message)
    return Fault.at(site, Rank.NO_PROGRESS, finding, RemedyKind.FRESH_CASTS)
