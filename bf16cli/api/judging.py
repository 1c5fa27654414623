"""`check` and `compare`: someone else's output against what it should be."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from bf16cli.analysis.detail import Detail
from bf16cli.analysis.judging.judge import format_of_output, require_format, stored_as
from bf16cli.api.comparing import run_compare
from bf16cli.api.options.judging import CHECK_ALLOWS, COMPARE_ALLOWS, CheckOptions, CompareOptions
from bf16cli.api.options.shared import Data
from bf16cli.api.report import Report
from bf16cli.api.workspace import Workspace, working
from bf16cli.errors import InputError
from bf16cli.files.objects import read_alike
from bf16cli.formats.elements import BF16
from bf16cli.records.checkpoints import CheckpointRecord
from bf16cli.records.verdict import CheckRecord, Judgement
from bf16cli.tensors.tensor import Source, only_tensor
from bf16cli.text import quoted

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
    space.inputs.options = replace(space.inputs.options, is_judged=True, may_be_empty=True)
    source = space.source("got", got)
    space.inputs.options = replace(space.inputs.options, is_judged=False)
    if "dtype" not in space.settings and len(source.tensors) == 1:
        space.use_format(format_of_output(source.tensors[0]) or BF16)
    return source


def _allowed(given: object, known: Sequence[str]) -> frozenset[str]:
    words = given if isinstance(given, list | tuple | set | frozenset) else str(given).split(",")
    causes = frozenset(str(word).strip().lower() for word in words)
    for cause in sorted(causes.difference(known)):
        raise InputError(f"`allow` cannot be {quoted(cause)} here. Choose from {', '.join(known)}.")
    return causes


def _detail(space: Workspace, allows: Sequence[str], wants_equal_shapes: bool) -> Detail:
    return replace(
        space.detail(),
        is_strict=space.settings.get("strict", False),
        has_max_error="max_error" in space.settings,
        allowed=_allowed(space.settings.get("allow", ()), allows),
        wants_equal_shapes=wants_equal_shapes,
    )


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


def judge_op(
    name: str, inputs: Sequence[Data], got: Data, options: CheckOptions, wants_equal_shapes: bool
) -> CheckReport:
    # The ops take a while to load, and `compare` needs none.
    from bf16cli.api.checking import run_check

    with working(options, CheckOptions) as space:
        judged, is_named = only_tensor(_open_output(got, space)), "dtype" in space.settings
        # Only an output without elements can come of an input without any.
        space.inputs.options = replace(space.inputs.options, may_be_empty=not judged.count)
        if judged.count and not is_named:
            require_format(judged)
        detail = _detail(space, CHECK_ALLOWS, wants_equal_shapes)
        record = run_check(name, inputs, judged, detail, space)
        guess = None if is_named else stored_as(judged, space.fmt)
        return _reported(replace(record, stored_as=guess), space)


def judge_pair(
    got: Data, reference: Data, options: CompareOptions, wants_equal_shapes: bool
) -> CheckReport | CheckpointReport:
    with working(options, CompareOptions) as space:
        space.inputs.options = replace(space.inputs.options, is_compared=True)
        got, reference, baseline = read_alike(got, reference, space.settings.get("baseline"))
        judged, wanted = _open_output(got, space), space.source("reference", reference)
        trusted = None if baseline is None else space.source("baseline", baseline)
        detail = _detail(space, COMPARE_ALLOWS, wants_equal_shapes)
        record = run_compare(judged, wanted, trusted, detail, space)
        if isinstance(record, CheckRecord):
            return _reported(record, space)
        _save_plot(record, space)
        return CheckpointReport.of(record, notes=space.host.notes, _top=space.top)


def check(name: str, /, *inputs: Data, got: Data, **options: Unpack[CheckOptions]) -> CheckReport:
    """Is my kernel's output right? If not, what is its mistake?

    `got` is judged against the correctly rounded result of the op on `inputs`, in its own format.
    No tolerance is needed.

    >>> check("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    return judge_op(name, inputs, got, options, wants_equal_shapes=False)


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
    return judge_pair(got, reference, options, wants_equal_shapes=False)
