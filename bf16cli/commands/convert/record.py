"""What `convert` returns."""

from bf16cli.commands.scan.record import ScanRecord
from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass(kw_only=True)
class ConversionRecord(ScanRecord):
    output: str
    # The entries that are not tensors, such as an epoch: those kept as metadata, and the others.
    metadata: list[str]
    left_out: list[str]
    # The files without weights that went from the input's folder to the output's.
    copied: list[str]
    # How many tensors had scales applied.
    dequantised: int
