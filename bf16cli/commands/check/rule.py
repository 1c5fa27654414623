"""The rule of a verdict: the reasons for failing, in the order in which they are tried."""

from bf16cli.commands.check.assess import Assessment
from bf16cli.commands.check.faults.diagnose import Diagnosis
from bf16cli.commands.check.findings import FRAMEWORK_BEHAVIOURS
from bf16cli.commands.check.record import Reason
from bf16cli.commands.check.statistics import Failures
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.stats.report_options import ReportOptions


@fast_dataclass
class Decision:
    verdict: str
    reason: Reason | None = None
    # The elements that fail, if they do so one by one. None if they fail together, as by a bias.
    failures: Failures | None = None


def decide(errors: Assessment, diagnosis: Diagnosis | None, options: ReportOptions) -> Decision:
    """The verdict on an output that is not exact.

    A tolerance that the user gives replaces every test of the errors' size, but not that of bias.
    """
    by_error_bound = not errors.has_tolerance
    too_far = errors.beyond_bound if by_error_bound else errors.beyond_tolerance

    if too_far:
        return Decision("fail", Reason.DISTANCE, too_far)
    if errors.bias:
        return Decision("fail", Reason.BIAS)
    if by_error_bound and errors.has_excess_rms:
        return Decision("fail", Reason.SPREAD)
    if by_error_bound and diagnosis and diagnosis.is_decisive:
        return Decision("fail", Reason.KNOWN_MISTAKE)
    if errors.needs_framework_behaviour and options.is_strict and not _is_allowed(errors, options):
        return Decision("fail", Reason.STRICT, errors.like_frameworks if by_error_bound else None)
    return Decision("usual" if errors.needs_framework_behaviour else "close")


def _is_allowed(errors: Assessment, options: ReportOptions) -> bool:
    """Whether the user has said that the frameworks' behaviour which the output has is meant."""
    behaviour = errors.framework_behaviour
    return behaviour is not None and FRAMEWORK_BEHAVIOURS[behaviour].id in options.allowed
