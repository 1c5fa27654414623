from bf16cli.cli.op_options import OpInputs, OpName, OpOptions, Steps
from bf16cli.cli.options import (
    OpDtype,
    Out,
    ReadingOptions,
    ReportOptions,
    RoundingOptions,
    grouped,
)
from bf16cli.formats.elements import OP_FORMATS, choose_format

EXAMPLES = """\
bf16 op bce preds.npy targets.npy
bf16 op gelu all:-8:8 --plot gelu.png
bf16 op tanh acts.safetensors:h.0 --backward --max-ulp 2
bf16 op add 4096 15
seq 3000 | bf16 op sum -"""


@grouped
def command(
    name: OpName,
    operands: OpInputs,
    *,
    dtype: OpDtype = "bf16",
    op: OpOptions,
    steps: Steps = False,
    out: Out = None,
    report: ReportOptions,
    rounding: RoundingOptions,
    reading: ReadingOptions,
) -> None:
    """How wrong is this op in bf16 on my data, and why?"""
    from bf16cli.cli.computing import compute_and_report
    from bf16cli.cli.session import Session

    fmt = choose_format(dtype, OP_FORMATS)
    with Session(reading, fmt) as session:
        problem = op.problem(name, operands, session, fmt, rounding.settled())
        compute_and_report(problem, session, report, out, steps)
