from typing import Annotated

from typer import Option

from bf16cli.cli.op_options import OpInputs, OpName, OpOptions, Steps
from bf16cli.cli.options import (
    Out,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    dtype_option,
    grouped,
)
from bf16cli.floats.formats import BF16, OP_FORMATS, choose_format
from bf16cli.ops.records import Compute

EXAMPLES = """\
bf16 check gelu in.npy --got out.npy
bf16 check gelu all --got dump.bin@bf16 --plot gelu.png
bf16 check tanh x.npy --backward --grad dy.npy --got dx.npy
bf16 check bce p.npy t.npy --got loss.npy --compute stepwise"""


@grouped
def command(
    name: OpName,
    operands: OpInputs,
    got: Annotated[str, Option(metavar="INPUT", help="The kernel's output.")],
    *,
    dtype: Annotated[str | None, dtype_option(OP_FORMATS, "that of --got, or bf16")] = None,
    op: OpOptions,
    steps: Steps = False,
    out: Out = None,
    report: ReportOptions,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """Is my kernel's output right? If not, what is its mistake?

    The output is judged against the correctly rounded result, or against the way that --compute
    names. --out writes that expected result.
    """
    from bf16cli.cli.judging import check_and_report
    from bf16cli.cli.session import Session

    chosen = None if dtype is None else choose_format(dtype, OP_FORMATS)
    with Session(reading, chosen or BF16) as session:
        output = session.inputs.tensor(got)
        fmt = chosen or output.narrow_format or BF16
        session.inputs.use_format(fmt)
        problem = op.problem(name, operands, session, fmt, rounding.settled(), Compute.IDEAL)
        check_and_report(problem, output, session, report, out, steps)
