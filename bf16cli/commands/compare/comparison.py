"""The inputs and options of one call of `compare`."""

from bf16cli.commands.compare.options import CompareSettings
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.session import Session
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.tensor import Source


@fast_dataclass(eq=False)
class Comparison:
    got: Source
    reference: Source
    baseline: Source | None
    report_options: ReportOptions
    session: Session[CompareSettings]

    @property
    def settings(self) -> CompareSettings:
        return self.session.settings

    @property
    def judges_values(self) -> bool:
        """A baseline or logits ask for a verdict on the values, however they are stored."""
        return bool(self.baseline or self.settings.wants_logits)

    @property
    def judges_quantisation(self) -> bool:
        """Whether the question is if quantising explains the distance from the original."""
        return not self.judges_values and any(tensor.quantised for tensor in self.got.tensors)
