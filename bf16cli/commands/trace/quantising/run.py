"""The main flow of `trace` in scaled formats, for one model and any number of its calls.

One call is explained, and gives the layers to keep wide. Later calls are only measured, with those
layers cast and with them kept, unless one is much larger: that is explained, and starts afresh.
"""

from dataclasses import replace

from torch import Tensor, nn

from bf16cli.commands.trace import findings as trace_findings
from bf16cli.commands.trace.measurement import memory
from bf16cli.commands.trace.measurement.padding_probe import Probe
from bf16cli.commands.trace.quantising import thresholds
from bf16cli.commands.trace.quantising.casts import CastStore, weight_bytes
from bf16cli.commands.trace.quantising.errors import (
    main_output,
)
from bf16cli.commands.trace.quantising.examined_call import ExaminedCall
from bf16cli.commands.trace.quantising.format_study import FormatStudy
from bf16cli.commands.trace.quantising.layers import (
    Layer,
    Selection,
    select_layers,
)
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.record import QuantisedRecord
from bf16cli.commands.trace.quantising.runs import CountingRun, QuantisedCall
from bf16cli.commands.trace.quantising.views import WeightMemory
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.errors import InputError
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter


def _refuse_if_too_large(call: QuantisedCall, layers: list[Layer], result_bytes: int) -> None:
    """There are the cast weights, and what the backward pass keeps."""
    needed, free = weight_bytes(layers) + result_bytes, memory.free_bytes(call.device)
    if needed > free:
        raise InputError(
            f"Quantising this call needs about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is"
            " free. Shorten the input, load the model in bf16, or trace one with fewer layers."
        )


def _views(call: QuantisedCall, selection: Selection) -> list[tuple[Tensor, list[Layer]]]:
    """Raises if there is one that no run can replace. A skipped weight stays as it is."""
    skipped = map(call.model.get_submodule, selection.skipped)
    wide = {id(weight) for module in skipped for weight in module.parameters(recurse=False)}
    memory = WeightMemory(selection.layers)
    memory.refuse_arrays(call.snapshot.arrays)
    return memory.views(tensor for tensor in call.tensors if id(tensor) not in wide)


def _without_views(call: QuantisedCall, selection: Selection) -> Selection:
    """A parameter that only shows the weights of some layers is cast with those."""
    cast = {id(view) for view, shown in call.views if view.numel() <= sum(x.count for x in shown)}
    uncast = {n: size for n, size in selection.uncast.items() if id(call.stored[n]) not in cast}
    return replace(selection, uncast=uncast)


class ModelStudy:
    """`has_more_calls` says whether it is worth keeping the cast weights."""

    def __init__(self, model: nn.Module, plan: Plan, has_more_calls: bool = False) -> None:
        self.model, self._plan = model, plan
        self._formats = [FormatStudy(fmt) for fmt in plan.formats]
        self._store = CastStore(len(plan.formats) * has_more_calls)
        # What keeps any call from passing.
        self._blocking: list[Finding] = []
        self.examined = self.rows = self._explained_rows = 0

    def examine(self, number: int, call: QuantisedCall, reporter: Reporter) -> None:
        """Raises an error if the call cannot be measured."""
        plan, selection = self._plan, select_layers(call.model, self._plan.skip)
        call.activations, call.views = plan.activations, _views(call, selection)
        selection = _without_views(call, selection)
        with shadowing_switches(call.device.type):
            reporter.progress("running the model", 0, None)
            reference = call.run(counted := CountingRun(call.memory_of(selection.layers)))
            output, layers = main_output(reference), selection.layers
            if not (used := [layer for layer in layers if layer in counted.used]):
                raise InputError(
                    f"This call of {call.name} uses none of the weights that would be cast."
                )
            call.padding.confirm(reference.floats, Probe(call))
            examined = ExaminedCall(
                number, call, selection, reference, output, counted.ops, plan, used
            )
            is_explained = examined.rows >= thresholds.MORE_ROWS_FACTOR * self._explained_rows
            if is_explained:
                _refuse_if_too_large(call, layers, counted.result_bytes)
            self._store.look_at(layers)
            for each in self._formats:
                casts = self._store.casts(layers, each.fmt, reporter)
                reporter.progress(f"running in {each.fmt.name}", 0, None)
                each.examine(examined, casts, is_explained)
                del casts
        self.examined, self.rows = self.examined + 1, self.rows + examined.rows
        self._explained_rows = examined.rows if is_explained else self._explained_rows
        self._blocking += [
            *trace_findings.unreadable_outputs(reference.unreadable),
            *trace_findings.unrestorable_state(call.snapshot.unrestorable),
        ]

    def records(self) -> list[QuantisedRecord]:
        """One for each format, or none until a call has been measured."""
        blocking = dict.fromkeys(self._blocking)
        found = (each.record() for each in self._formats if self.examined)
        return [replace(r, findings=[*r.findings, *blocking]) for r in found if r]


def quantise_call(call: QuantisedCall, plan: Plan, reporter: Reporter) -> list[QuantisedRecord]:
    study = ModelStudy(call.model, plan)
    study.examine(1, call, reporter)
    return [replace(record, call=None) for record in study.records()]
