from dataclasses import replace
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
from bf16cli.formats.elements import BF16, OP_FORMATS, choose_format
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
    from bf16cli.analysis.inspection.op import run_op
    from bf16cli.analysis.inspection.trace import trace
    from bf16cli.analysis.judging.check import run_check
    from bf16cli.analysis.measures.gate import Wishes
    from bf16cli.cli.judging import report_verdict
    from bf16cli.cli.reporting import checked_output, save, wishes_of
    from bf16cli.cli.session import Session
    from bf16cli.tensors.tensor import Source

    chosen = None if dtype is None else choose_format(dtype, OP_FORMATS)
    with Session(reading, chosen or BF16) as session:
        judged, workers = session.inputs.tensor(got), session.workers
        fmt = chosen or judged.narrow_format or BF16
        session.inputs.use_format(fmt)
        problem = op.problem(name, operands, session, fmt, rounding.settled(), Compute.IDEAL)
        output = None if out is None else checked_output(out, fmt, report.force, session)
        verdict, profile = run_check(problem, judged, wishes_of(report, session), workers)
        if steps:
            verdict = replace(verdict, trace=trace(problem, workers))
        if output and (expected := run_op(problem, Wishes(results=True), workers).results):
            save(output, Source([expected]), session)
        report_verdict(verdict, profile, session, report, output)
