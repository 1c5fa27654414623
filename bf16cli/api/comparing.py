"""From two tensors to the verdict on the first."""

from dataclasses import replace

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.baseline import BaselineStandard
from bf16cli.analysis.judging.compare import TensorStandard
from bf16cli.analysis.judging.judge import judge
from bf16cli.analysis.judging.logits import compare_logits
from bf16cli.api.workspace import Workspace
from bf16cli.errors import InputError
from bf16cli.records.verdict import CheckRecord
from bf16cli.tensors.tensor import Tensor


def run_compare(got: Tensor, reference: Tensor, detail: Detail, space: Workspace) -> CheckRecord:
    settings = space.settings
    standard: TensorStandard
    if "baseline" in settings:
        baseline = space.tensor("baseline", settings["baseline"])
        standard = BaselineStandard(got, reference, baseline, space.fmt, space.rounding)
    else:
        standard = TensorStandard(got, reference, space.fmt, space.rounding)
    logits = settings.get("logits") and compare_logits(got, standard.reference, space.workers)
    record = replace(judge(standard, got, detail, space.workers), logits=logits or None)
    if isinstance(standard, BaselineStandard):
        return replace(record, baseline=standard.record(record.rel_error.l2))
    return record


def refuse_options_of_one_tensor(space: Workspace) -> None:
    for keyword in ("baseline", "logits"):
        if space.settings.get(keyword, False) is not False:
            raise InputError(f"`{keyword}` is for one tensor. Name it on each side, as FILE:NAME.")
