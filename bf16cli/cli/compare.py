from typing import Annotated

from typer import Argument

from bf16cli.cli.options import (
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    dtype_option,
    grouped,
)
from bf16cli.floats.formats import BF16, NARROW_FORMATS, choose_format

EXAMPLES = """\
bf16 compare out_bf16.npy ref_f32.npy
bf16 compare dump.bin@bf16 ref.npy --rtol 0.01 --atol 1e-5
bf16 compare converted.safetensors original.safetensors"""


@grouped
def command(
    got: Annotated[str, Argument(metavar="GOT", help="The tensor or checkpoint under test.")],
    reference: Annotated[str, Argument(metavar="REFERENCE", help="What it should be.")],
    *,
    dtype: Annotated[str | None, dtype_option(NARROW_FORMATS, "that of GOT, or bf16")] = None,
    report: ReportOptions,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """How far apart are these two tensors or checkpoints?

    GOT is judged against the reference rounded to the format. Checkpoints pair by tensor name.
    """
    from bf16cli.cli.judging import compare_and_report
    from bf16cli.cli.session import Session

    chosen = None if dtype is None else choose_format(dtype, NARROW_FORMATS)
    with Session(reading, chosen or BF16) as session:
        output = session.inputs.source(got)
        session.inputs.use_format(chosen or output.tensors[0].narrow_format or BF16)
        wanted = session.inputs.source(reference)
        compare_and_report(output, wanted, chosen, rounding.settled(), session, report)
