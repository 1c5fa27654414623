"""What the calls of a model show of one format: its error, its shares and its remedy."""

import math
from dataclasses import dataclass, field, replace

from bf16cli.commands.trace import findings as trace_findings
from bf16cli.commands.trace.quantising import findings
from bf16cli.commands.trace.quantising.casts import Casts, weight_bytes
from bf16cli.commands.trace.quantising.errors import (
    Pool,
    RunErrors,
)
from bf16cli.commands.trace.quantising.examined_call import ExaminedCall
from bf16cli.commands.trace.quantising.record import KeptWide, QuantisedRecord
from bf16cli.commands.trace.quantising.remedy import layers_to_keep
from bf16cli.commands.trace.record import (
    CallError,
    ModuleShare,
    NotFinite,
    OutputError,
    ScriptCall,
    TopChanges,
    worst_errors,
)
from bf16cli.dispatch.values import has_nan_or_inf
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.report.records import Finding


@dataclass
class _Explanation:
    """What one call showed of one format, and the errors of that call and of those since."""

    record: QuantisedRecord
    rows: int
    kept: list[str]
    cast: Pool
    remedied: Pool


@dataclass
class FormatStudy:
    fmt: ScaledFormat
    explanation: _Explanation | None = None
    # These are of all the examined calls.
    worst: list[CallError] = field(default_factory=list)
    not_finite: NotFinite | None = None

    def examine(self, examined: ExaminedCall, casts: Casts, is_explained: bool) -> None:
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
        self._pool(examined, casts, errors)

    def _pool(self, examined: ExaminedCall, casts: Casts, errors: RunErrors) -> None:
        """Adds the call's errors to those of the explained one, if they are of the same kind."""
        explanation, layers = self.explanation, examined.selection.layers
        assert explanation
        is_same_output = examined.output == explanation.record.output
        if not is_same_output or errors.target.metric != explanation.cast.metric:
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
    examined: ExaminedCall,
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
