"""The main flow of `trace` in scaled formats, for one model and any number of its calls.

One call is explained, and gives the layers to keep wide. Later calls are only measured, with those
layers cast and with them kept, unless one is much larger: that is explained, and starts afresh.
"""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from bf16cli.commands.trace import findings as trace_findings
from bf16cli.commands.trace.measurement import memory
from bf16cli.commands.trace.measurement.failures import model_failure
from bf16cli.commands.trace.quantising import findings, thresholds
from bf16cli.commands.trace.quantising.casts import Casts, CastStore, weight_bytes
from bf16cli.commands.trace.quantising.errors import (
    Pool,
    RunErrors,
    errors_of,
    main_output,
)
from bf16cli.commands.trace.quantising.layers import (
    Layer,
    Selection,
    select_layers,
)
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.record import KeptWide, QuantisedRecord
from bf16cli.commands.trace.quantising.remedy import layers_to_keep
from bf16cli.commands.trace.quantising.runs import CountingRun, QuantisedCall
from bf16cli.commands.trace.quantising.views import UncastAlias, WeightMemory
from bf16cli.commands.trace.record import (
    CallError,
    ModuleShare,
    NotFinite,
    OutputError,
    ScriptCall,
    TopChanges,
    worst_errors,
)
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.dispatch.values import has_nan_or_inf
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.report.records import Finding
from bf16cli.reporter import Reporter


@fast_dataclass
class _Examined:
    """One call, with its outputs as the model is."""

    number: int
    call: QuantisedCall
    selection: Selection
    reference: NamedOutputs
    output: str
    ops: int
    plan: Plan
    # The layers whose weights the call reads.
    used: list[Layer]

    @property
    def rows(self) -> int:
        """Without the padding."""
        values = self.reference.floats[self.output]
        return math.prod(values.shape[:-1]) - self.call.padding.left_out(self.output, values).rows

    def errors(self, got: NamedOutputs) -> RunErrors:
        return errors_of(got, self.reference, self.output, self.plan.metric, self.call.padding)

    def measure(self, layers: list[Layer], casts: Casts) -> RunErrors:
        try:
            got = self.call.run_cast(layers, casts)
        except UncastAlias:
            raise
        except Exception as error:
            raise model_failure(self.call.model, "once it is quantised", error) from error
        return self.errors(got)

    def share_out(self, casts: Casts) -> tuple[RunErrors, dict[str, float], list[Finding]]:
        """The errors with all layers cast, each layer's share, and any findings on those."""
        layers, judged = self.selection.layers, list[RunErrors]()

        def judge(got: NamedOutputs) -> tuple[str, Tensor | None]:
            judged.append(errors := self.errors(got))
            if not 0 < errors.value < math.inf:
                return self.output, None
            return self.output, errors.target.gradient(got.floats[self.output])

        try:
            found = self.call.run_for_shares(layers, casts, judge)
        except Exception as error:
            return self.measure(layers, casts), {}, [findings.no_gradient(error)]
        if not (shares := found.of_layers):
            return judged[0], {}, []
        remarks = findings.rough_shares(sum(shares.values()))
        if self.plan.activations:
            used = (layer for layer in layers if shares[layer.name])
            missed = [x.name for x in used if x.has_experts or x.name not in found.called]
            remarks += findings.uncast_inputs(missed)
        return judged[0], shares, remarks


@dataclass
class _Explanation:
    """What one call showed of one format, and the errors of that call and of those since."""

    record: QuantisedRecord
    rows: int
    kept: list[str]
    cast: Pool
    remedied: Pool


@dataclass
class _Format:
    fmt: ScaledFormat
    explanation: _Explanation | None = None
    # These are of all the examined calls.
    worst: list[CallError] = field(default_factory=list)
    not_finite: NotFinite | None = None

    def examine(self, examined: _Examined, casts: Casts, is_explained: bool) -> None:
        layers, number = examined.selection.layers, examined.number
        if is_explained:
            errors, shares, remarks = examined.share_out(casts)
            self.explanation = _explanation(examined, self.fmt, casts, errors, shares, remarks)
        else:
            errors = examined.measure(layers, casts)
        found = (CallError(number, out.name, out.metric, out.value) for out in errors.outputs)
        self.worst = worst_errors([*self.worst, *found])
        if errors.has_new_not_finite and not (self.not_finite and self.not_finite.is_fault):
            self.not_finite = NotFinite(None, number, in_f32_too=False)
        elif not self.not_finite and any(map(has_nan_or_inf, examined.reference.floats.values())):
            self.not_finite = NotFinite(None, number, in_f32_too=True)
        explanation = self.explanation
        assert explanation
        if (examined.output, errors.target.metric) != (
            explanation.record.output,
            explanation.cast.metric,
        ):
            return
        explanation.cast.add(errors, examined.rows)
        if explanation.kept:
            others = [layer for layer in layers if layer.name not in explanation.kept]
            explanation.remedied.add(examined.measure(others, casts), examined.rows)

    def record(self) -> QuantisedRecord | None:
        if not (explanation := self.explanation):
            return None
        record, cast, remedied = explanation.record, explanation.cast, explanation.remedied
        remedy = None
        if record.remedy and remedied.rows == cast.rows and remedied.error < cast.error:
            remedy = replace(record.remedy, error_after=remedied.error, top1_flips=remedied.flips)
        found = [
            *record.findings,
            *trace_findings.padding(cast.padding),
            *findings.few_rows(cast.metric, cast.rows, explanation.rows),
        ]
        if first := self.not_finite:
            found.insert(0, findings.not_finite(first.call, first.is_fault))
        return replace(
            record,
            error=OutputError(cast.metric, cast.error),
            remedy=remedy,
            findings=found,
            worst=self.worst,
            not_finite=self.not_finite,
            top1=None if cast.flips is None else TopChanges(cast.flips, cast.rows),
            top1_flips=cast.flips,
            rows=cast.rows,
            pooled_calls=cast.calls,
        )


def _explanation(
    examined: _Examined,
    fmt: ScaledFormat,
    casts: Casts,
    errors: RunErrors,
    shares: dict[str, float],
    found: list[Finding],
) -> _Explanation:
    selection, plan = examined.selection.only(examined.used), examined.plan
    metric = errors.target.metric
    layers, count = {layer.name: layer for layer in selection.layers}, selection.weights.cast
    sizes = {name: layer.count for name, layer in layers.items()}
    shares = {name: share for name, share in shares.items() if name in layers}
    unused = [layer.name for layer in examined.selection.layers if layer.name not in layers]
    kept = layers_to_keep(shares, sizes, plan.keep * count)
    bits = sum(casts[name].bits for name in layers)
    added_bits = sum(8 * weight_bytes([layers[name]]) - casts[name].bits for name in kept)
    remedy = KeptWide(
        keep_f32=[module for name in kept for module in layers[name].modules],
        error_after=math.inf,
        f32_results=[],
        untie=[],
        f32_inputs=[],
        kept_share=sum(map(sizes.__getitem__, kept)) / count,
        bits_per_weight=(bits + added_bits) / count,
        top1_flips=None,
    )
    record = QuantisedRecord(
        model=examined.call.name,
        dtype=fmt.name,
        mode="quantised",
        output=examined.output,
        ops=examined.ops,
        error=OutputError(metric, errors.value),
        outputs=errors.outputs,
        caches=examined.reference.caches,
        explained=sum(shares.values()) if errors.value else 1.0,
        remedy=remedy if kept else None,
        findings=[
            *found,
            *findings.uncast_weights(selection),
            *findings.unused_layers(unused),
        ],
        modules=[ModuleShare(n, shares[n]) for n in sorted(shares, key=lambda n: -shares[n])],
        call=ScriptCall(examined.number, examined.number),
        worst=[],
        not_finite=None,
        classes={
            name: type(module).__name__
            for x in layers.values()
            for name, module in x.modules.items()
        },
        order=tuple(shares),
        bits_per_weight=bits / count,
        top1_flips=errors.flips,
        rows=examined.rows,
        pooled_calls=1,
        weights=selection.weights,
        skipped=selection.skipped,
        activations=plan.activations.name if plan.activations else None,
        keep=plan.keep,
        sizes={name: size / count for name, size in sizes.items()},
    )
    return _Explanation(record, examined.rows, kept, Pool(metric), Pool(metric))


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


class ModelStudy:
    """`has_more_calls` says whether it is worth keeping the cast weights."""

    def __init__(self, model: nn.Module, plan: Plan, has_more_calls: bool = False) -> None:
        self.model, self._plan = model, plan
        self._formats = [_Format(fmt) for fmt in plan.formats]
        self._store = CastStore(len(plan.formats) * has_more_calls)
        # What keeps any call from passing.
        self._blocking: list[Finding] = []
        self.examined = self.rows = self._explained_rows = 0

    def examine(self, number: int, call: QuantisedCall, reporter: Reporter) -> None:
        """Raises an error if the call cannot be measured."""
        plan, selection = self._plan, select_layers(call.model, self._plan.skip)
        call.activations, call.views = plan.activations, _views(call, selection)
        with shadowing_switches(call.device.type):
            reporter.progress("running the model", 0, None)
            reference = call.run(counted := CountingRun(call.memory_of(selection.layers)))
            output, layers = main_output(reference), selection.layers
            if not (used := [layer for layer in layers if layer in counted.used]):
                raise InputError(
                    f"This call of {call.name} uses none of the weights that would be cast."
                )
            examined = _Examined(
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
