"""The rule of a verdict, on assessments that are written by hand, and then on real outputs."""

from types import SimpleNamespace

import numpy as np
import pytest
from commands.check.outputs import both_ways, compared, scattered

from bf16cli.commands.check.assess import Assessment
from bf16cli.commands.check.bias import Bias
from bf16cli.commands.check.faults.diagnose import Diagnosis
from bf16cli.commands.check.record import Direction, Reason
from bf16cli.commands.check.rule import decide
from bf16cli.stats.report_options import ReportOptions

# The rule only hands failures on, so a name can stand for them.
FAR, OVER_TOLERANCE, LIKE_FRAMEWORKS = "far", "over the tolerance", "like the frameworks"
# What each reason rests on, in the order in which the reasons are tried.
EVIDENCE = {
    Reason.DISTANCE: {"beyond_bound": FAR},
    Reason.BIAS: {"bias": Bias(Direction.UP, 1.0)},
    Reason.SPREAD: {"has_excess_rms": True},
    Reason.KNOWN_MISTAKE: {"diagnosis": Diagnosis(None, None, is_decisive=True)},
    Reason.STRICT: {
        "needs_framework_behaviour": True,
        "like_frameworks": LIKE_FRAMEWORKS,
        "is_strict": True,
    },
}


def decided(diagnosis=None, is_strict=False, tolerance=None, beyond_tolerance=None, **shown):
    figures = SimpleNamespace(tolerance=tolerance)
    nothing_shown = {
        "sample": None,
        "stats": SimpleNamespace(figures=figures, beyond_tolerance=beyond_tolerance),
        "beyond_bound": None,
        "like_frameworks": None,
        "bias": None,
        "has_excess_rms": False,
        "needs_framework_behaviour": False,
        "framework_behaviour": None,
        "to_explain": None,
        "noise_share": 0.0,
    }
    decision = decide(
        Assessment(**nothing_shown | shown), diagnosis, ReportOptions(is_strict=is_strict)
    )
    return decision.verdict, decision.reason, decision.failures


@pytest.mark.parametrize(
    ("reason", "failures"),
    list(zip(EVIDENCE, [FAR, None, None, None, LIKE_FRAMEWORKS], strict=True)),
)
def test_each_reason_fails_an_output_and_comes_before_the_later_ones(reason, failures):
    assert decided(**EVIDENCE[reason]) == ("fail", reason, failures)
    later = list(EVIDENCE.values())[list(EVIDENCE).index(reason) :]
    everything = {name: value for evidence in later for name, value in evidence.items()}
    assert decided(**everything) == ("fail", reason, failures)


def test_an_output_with_no_reason_to_fail_is_close_or_usual():
    assert decided() == decided(is_strict=True) == ("close", None, None)
    assert decided(needs_framework_behaviour=True) == ("usual", None, None)


def test_a_cause_that_is_not_decisive_fails_nothing():
    assert decided(Diagnosis(None, None, is_decisive=False)) == ("close", None, None)


@pytest.mark.parametrize("reason", [Reason.DISTANCE, Reason.SPREAD, Reason.KNOWN_MISTAKE])
def test_a_tolerance_replaces_the_tests_of_size(reason):
    assert decided(tolerance=True, **EVIDENCE[reason]) == ("close", None, None)
    failed = decided(tolerance=True, beyond_tolerance=OVER_TOLERANCE, **EVIDENCE[reason])
    assert failed == ("fail", Reason.DISTANCE, OVER_TOLERANCE)


@pytest.mark.parametrize("reason", [Reason.BIAS, Reason.STRICT])
def test_a_tolerance_excuses_no_bias_and_does_not_undo_strict(reason):
    assert decided(tolerance=True, **EVIDENCE[reason]) == ("fail", reason, None)


@pytest.mark.parametrize(
    ("ulps", "options", "verdict", "reason", "failures"),
    [
        (np.zeros(1000), {}, "exact", None, 0),
        (both_ways(1000, 100), {}, "close", None, 0),
        (both_ways(1000, 100, size=2), {}, "usual", None, 0),
        (both_ways(1000, 100, size=2), {"strict": True}, "fail", Reason.STRICT, 100),
        (scattered(1000, {30: 3}), {}, "fail", Reason.DISTANCE, 3),
        (scattered(1000, {30: 3}), {"max_ulp": 31}, "close", None, 0),
        (both_ways(1000, 100), {"max_ulp": 0.9}, "fail", Reason.DISTANCE, 100),
        (scattered(1000, {1: 100}), {}, "fail", Reason.BIAS, 0),
        (scattered(1000, {1: 100}), {"max_ulp": 2}, "fail", Reason.BIAS, 0),
        (both_ways(1000, 800), {}, "fail", Reason.SPREAD, 0),
        (both_ways(1000, 800), {"max_ulp": 2}, "close", None, 0),
    ],
)
def test_real_outputs_reach_each_verdict(ulps, options, verdict, reason, failures):
    report = compared(ulps, **options)
    assert (report.verdict, report.reason, report.failures) == (verdict, reason, failures)
