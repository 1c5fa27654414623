"""`compare --allow` accepts another rounding, or noise of a behaviour's size, and no more."""

import numpy as np
import pytest
from hardware.cases import ALLOWABLE, case_named, stored, with_faults
from hardware.tensor_cores import truncated
from support import finding_ids, normal

from bf16cli import compare
from bf16cli.testing import assert_close

REFERENCE = normal((32, 64)).astype(np.float64)
TRUNCATED = stored(truncated(REFERENCE, 8), "bf16")


@pytest.mark.parametrize("name", [*ALLOWABLE, "Ada's e5m2 into f32", "GELU in f16"])
def test_a_behaviour_is_usual_and_a_fault_beside_it_fails(name):
    cause, case = case_named(name)

    def verdict(values):
        return compare(case.stored(values), case.exact, dtype=case.dtype, allow=cause).verdict

    assert verdict(case.result) in ("close", "usual")
    for fault, values in with_faults(case.result).items():
        assert verdict(values) == "fail", fault


def test_an_allowed_rounding_is_repeated():
    assert 'allow="truncation"' in compare(TRUNCATED, REFERENCE).cause.message
    report = assert_close(TRUNCATED, REFERENCE, allow="truncation", strict=True)
    assert (report.verdict, report.cause.id) == ("usual", "truncation")
    assert compare(TRUNCATED, REFERENCE, allow="round-up,ties-away").verdict == "fail"

    faulty = TRUNCATED.copy()
    faulty[-1] = 0
    assert compare(faulty, REFERENCE, allow="truncation").cause.id == "region"


@pytest.mark.parametrize("cause", ["tf32-inputs", "bf16-accumulator"])
def test_allowed_noise_does_not_excuse_a_named_mistake(cause):
    report = compare(TRUNCATED, REFERENCE, allow=cause)
    assert (report.verdict, report.cause.id) == ("fail", "truncation")


def test_the_model_of_the_noise_is_not_reported_as_a_baseline():
    cause, case = case_named("TF32 matmul")
    report = compare(case.result, case.exact, allow=cause).to_dict()
    assert (finding_ids(report), "baseline" in report) == ([cause], False)


def test_each_tensor_of_a_checkpoint_may_have_it():
    got = {"a": TRUNCATED, "b": stored(REFERENCE, "bf16")}
    want = {"a": REFERENCE, "b": REFERENCE}
    assert compare(got, want).verdict == "fail"
    assert compare(got, want, allow="truncation").verdict == "usual"
    got["b"] = stored(REFERENCE * 1.02, "bf16")
    assert compare(got, want, allow="truncation").verdict == "fail"
