"""From an op's name and inputs to the verdict on an output."""

from collections.abc import Sequence
from dataclasses import replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.inspection.op import run_op
from bf16cli.analysis.inspection.steps import follow_steps
from bf16cli.analysis.judging.check import OpStandard, pose_for
from bf16cli.analysis.judging.judge import judge
from bf16cli.api.options.shared import Data
from bf16cli.api.posing import bind_op_or_formula, method_of
from bf16cli.api.workspace import Workspace
from bf16cli.engine.results import Results
from bf16cli.files.outputs import write_output
from bf16cli.ops.op import Compute
from bf16cli.records.verdict import CheckRecord
from bf16cli.tensors.tensor import Source, Tensor


def run_check(
    name: str, inputs: Sequence[Data], got: Tensor, detail: Detail, space: Workspace
) -> CheckRecord:
    call, tensors = bind_op_or_formula(name, inputs, space)
    problem = pose_for(got, call, tensors, method_of(call, space, Compute.IDEAL))
    output = space.output(space.settings["out"]) if "out" in space.settings else None
    record = judge(OpStandard(problem), got, detail, space.workers)
    if space.settings.get("steps"):
        record = replace(record, **vars(follow_steps(problem, space.workers)))
    if output:
        results = Results(problem.fmt, problem.job.order)
        run_op(problem, Detail(), space.workers, results)
        write_output(output, Source([results.tensor()]), space.inputs)
    return record
