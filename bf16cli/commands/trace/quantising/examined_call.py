"""One call of a model, whose outputs are measured with any of its layers cast."""

import math

from torch import Tensor

from bf16cli.commands.trace.measurement.failures import model_failure
from bf16cli.commands.trace.quantising import findings
from bf16cli.commands.trace.quantising.casts import Casts
from bf16cli.commands.trace.quantising.errors import (
    RunErrors,
    errors_of,
)
from bf16cli.commands.trace.quantising.layers import (
    Layer,
    Selection,
)
from bf16cli.commands.trace.quantising.plan import Plan
from bf16cli.commands.trace.quantising.runs import QuantisedCall
from bf16cli.commands.trace.quantising.views import UncastAlias
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.records import Finding


@fast_dataclass
class ExaminedCall:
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
        except UncastAlias:
            raise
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
