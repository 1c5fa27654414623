"""`check` and `compare`: someone else's output against what it should be."""

from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.checkpoints import are_integers, compare_checkpoints, pairs_by_name
from bf16cli.analysis.judging.judge import format_of_output
from bf16cli.api.comparing import refuse_options_of_one_tensor, run_compare
from bf16cli.api.options.judging import CheckOptions, CompareOptions
from bf16cli.api.options.shared import Data
from bf16cli.api.report import Report
from bf16cli.api.workspace import Workspace, working
from bf16cli.files.objects import read_alike
from bf16cli.formats.elements import BF16
from bf16cli.records.checkpoints import CheckpointRecord
from bf16cli.records.verdict import CheckRecord, Judgement
from bf16cli.tensors.tensor import Source, only_tensor

if TYPE_CHECKING:
    from bf16cli.render.screen import Screen


class CheckReport(Report, CheckRecord):
    """The verdict on one output. See `verdict`, `cause`, `findings` and `worst`."""

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def draw(self, screen: "Screen") -> None:
        from bf16cli.render.verdict import show_check

        show_check(screen, self)


class CheckpointReport(Report, CheckpointRecord):
    """The verdict on a checkpoint, with one for each of its `tensors`, worst first."""

    _top: int

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def draw(self, screen: "Screen") -> None:
        from bf16cli.render.checkpoints import show_checkpoints

        show_checkpoints(screen, self, self._top)


def _open_output(got: Data, space: Workspace) -> Source:
    """Its format is the one to judge in, unless that is given."""
    space.inputs.options = replace(space.inputs.options, is_judged=True)
    source = space.source("got", got)
    space.inputs.options = replace(space.inputs.options, is_judged=False)
    if "dtype" not in space.settings and len(source.tensors) == 1:
        space.use_format(format_of_output(source.tensors[0]))
    return source


def _detail(space: Workspace) -> Detail:
    return replace(space.detail(), is_strict=space.settings.get("strict", False))


def _save_plot(record: Judgement, space: Workspace) -> None:
    if "plot" in space.settings:
        from bf16cli.render.plot import error_figure
        from bf16cli.render.verdict import check_title

        command = check_title(record) if isinstance(record, CheckRecord) else "compare"
        cause = f" ({record.cause.id})" if record.cause and record.verdict == "fail" else ""
        title = f"{command}: {record.verdict}{cause}"
        # A checkpoint has no one map of its failures.
        where = record.where if isinstance(record, CheckRecord) else None
        space.save_plot(lambda: error_figure(title, record, record.profile, where))


def _reported(record: CheckRecord, space: Workspace) -> CheckReport:
    _save_plot(record, space)
    return CheckReport.of(record, notes=space.host.notes)


def check(name: str, /, *inputs: Data, got: Data, **options: Unpack[CheckOptions]) -> CheckReport:
    """Is my kernel's output right? If not, what is its mistake?

    `got` is judged against the correctly rounded result of the op on `inputs`, in its own format.
    No tolerance is needed.

    >>> check("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    # The ops take a while to load, and `compare` needs none.
    from bf16cli.api.checking import run_check

    with working(options, CheckOptions) as space:
        judged = only_tensor(_open_output(got, space))
        return _reported(run_check(name, inputs, judged, _detail(space), space), space)


def compare(
    got: Data, reference: Data, **options: Unpack[CompareOptions]
) -> CheckReport | CheckpointReport:
    """How far apart are two tensors, or two checkpoints?

    `got` is judged against `reference` rounded to the format, so give the widest reference that
    you have. Mappings pair by name. Quantised weights fail where they are further from
    the original than their format explains.

    >>> compare([3.140625], [3.14]).verdict
    'exact'
    """
    with working(options, CompareOptions) as space:
        space.inputs.options = replace(space.inputs.options, is_compared=True)
        got, reference = read_alike(got, reference)
        judged, wanted = _open_output(got, space), space.source("reference", reference)
        # A baseline or logits ask for the judgement of one tensor, however it is stored.
        is_judged = "baseline" in space.settings or space.settings.get("logits")
        is_quantised = not is_judged and any(tensor.quantised for tensor in judged.tensors)
        if not is_judged and not is_quantised and any(t.quantised for t in wanted.tensors):
            space.host.note(
                "the reference is quantised, so the first input is judged as its dequantised copy."
                " To measure what quantising cost, swap the two."
            )
        if are_integers(judged, wanted) and not is_judged and "dtype" not in space.settings:
            wanted = Source([replace(wanted.tensors[0], name=judged.tensors[0].name)])
        elif not is_quantised and not pairs_by_name(judged, wanted):
            tensors = only_tensor(judged), only_tensor(wanted)
            return _reported(run_compare(*tensors, _detail(space), space), space)
        from bf16cli.analysis.judging.quantised import compare_quantised

        refuse_options_of_one_tensor(space)
        chosen, detail = space.settings.get("dtype"), _detail(space)
        record = (
            compare_quantised(judged, wanted, chosen or BF16, detail, space.workers)
            if is_quantised
            else compare_checkpoints(judged, wanted, chosen, space.rounding, detail, space.workers)
        )
        _save_plot(record, space)
        return CheckpointReport.of(record, notes=space.host.notes, _top=space.top)
