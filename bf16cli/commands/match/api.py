"""`match`: any kernel, with its gradients, against a reference that is plain PyTorch."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from bf16cli.commands.match.options import MatchKeywords, MatchSettings
from bf16cli.commands.match.record import MatchRecord
from bf16cli.errors import InputError
from bf16cli.random_state import imported_quietly
from bf16cli.report.base import Report
from bf16cli.session import open_session

if TYPE_CHECKING:
    from bf16cli.report.screen import Screen


class MatchReport(Report, MatchRecord):
    """The verdict on a kernel. See `verdict`, `outputs`, `cause`, `variation` and `findings`."""

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.match.screen import show_match

        show_match(screen, self)


def match(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *inputs: Any,
    **options: Unpack[MatchKeywords],
) -> MatchReport:
    """Does my kernel compute what this PyTorch function does, gradients too?

    Both are called on copies of `inputs`. Every output is judged, every gradient, and every input
    that either side changes in place. No tolerance is needed: it comes from the reference's own
    data flow. `bf16cli.testing.assert_matches` explains the keywords.
    """
    settings = MatchSettings.parse(options)
    free_lengths = settings.free_lengths()
    if find_spec("torch") is None:
        raise InputError("match needs the torch extra. Install it with: pip install torch")
    imported_quietly("bf16cli.commands.match.sweep")
    from bf16cli.commands.match.callee import Callee
    from bf16cli.commands.match.expectation import Expectation
    from bf16cli.commands.match.run import match_on
    from bf16cli.commands.match.sweep import sweep

    tested, trusted = Callee(kernel, "kernel"), Callee(reference, "reference")
    with open_session(settings) as session:
        named = dict(zip(trusted.input_names(len(inputs)), inputs, strict=True))
        expectation = Expectation(trusted, named, settings)
        expectation.refuse_rounding_errors()
        if settings.sweep:
            record = sweep(tested, expectation, session, free_lengths)
        else:
            record = match_on(tested, expectation, session)
    return MatchReport.of(record, notes=session.reporter.notes)
