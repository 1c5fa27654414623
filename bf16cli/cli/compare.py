from typing import Annotated

from typer import Argument

from bf16cli.cli.options import (
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    dtype_option,
    grouped,
)
from bf16cli.formats.elements import BF16, NARROW_FORMATS, choose_format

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
    from bf16cli.analysis.judging.checkpoints import compare_checkpoints, pairs_by_name
    from bf16cli.analysis.judging.compare import compare_tensors
    from bf16cli.cli.judging import report_checkpoints, report_verdict
    from bf16cli.cli.reporting import wishes_of
    from bf16cli.cli.session import Session
    from bf16cli.tensors.tensor import only_tensor

    chosen = None if dtype is None else choose_format(dtype, NARROW_FORMATS)
    with Session(reading, chosen or BF16) as session:
        judged = session.inputs.source(got)
        fmt = chosen or judged.tensors[0].narrow_format or BF16
        session.inputs.use_format(fmt)
        wanted = session.inputs.source(reference)
        how = rounding.settled(), wishes_of(report, session), session.workers
        if pairs_by_name(judged, wanted):
            report_checkpoints(*compare_checkpoints(judged, wanted, chosen, *how), session, report)
        else:
            verdict, profile = compare_tensors(only_tensor(judged), only_tensor(wanted), fmt, *how)
            report_verdict(verdict, profile, session, report)
