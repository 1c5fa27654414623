"""`scan` calls whole numbers integers, or rounded, only where the values show it."""

import numpy as np
import pytest
from support import cast, normal

import bf16cli


def ids(data, dtype="bf16"):
    return [finding.id for finding in bf16cli.scan(data, dtype=dtype).findings]


def field(mean, spread, dtype):
    return cast(mean + normal(2048, scale=spread), dtype)


@pytest.mark.parametrize(
    ("mean", "spread", "stored", "dtype"),
    [
        (54000, 200, "f16", "bf16"),
        (54000, 200, "f16", "f16"),
        (54000, 200, "f16", "mxfp8"),
        (9000, 1500, "f16", "bf16"),
        (288, 2, "f16", "bf16"),
        (101300, 4000, "bf16", "mxfp8"),
        (0, 1, "bf16", "f32"),
    ],
)
def test_a_rounded_field_is_said_to_be_so(mean, spread, stored, dtype):
    found = ids(field(mean, spread, stored), dtype)
    assert "already-rounded" in found
    assert not {"integers-collide", "whole-numbers"} & set(found)


@pytest.mark.parametrize(
    "values",
    [
        np.arange(4096),
        np.arange(1000),
        np.arange(1024, 2048),
        np.arange(2048, 4096, 2),
        np.arange(0, 65000, 64),
        np.random.default_rng(0).integers(1000, size=64),
        np.random.default_rng(0).integers(50000, 50257, size=2048),
    ],
)
@pytest.mark.parametrize("stored", [np.float32, np.float64, np.int64])
def test_integers_are_called_integers(values, stored):
    assert ids(values.astype(stored)) == ["integers-collide"]


def test_where_the_values_cannot_tell_neither_is_claimed():
    assert ids(field(1500, 50, "f16")) == ["whole-numbers"]


def test_values_that_their_stored_type_makes_whole_are_no_integers():
    assert ids(field(54000, 200, "f16").astype(np.float16)) == []
    assert ids(field(1e9, 1e7, "bf16") + normal(2048, 1, 1e5)) == []


def test_a_grid_was_not_rounded():
    assert ids(np.arange(0, 360, 0.25, np.float32)) == []


def test_step_counters_are_not_cast():
    weights = normal(64).astype(np.float16)
    state = {"w": weights, "state.0.step": np.array(1501, np.float32)}
    report = bf16cli.scan(state)
    assert [row.name for row in report.tensors if row.skipped] == ["state.0.step"]
    assert not report.findings
    assert bf16cli.scan({"w": weights, "mask": np.array(-1e9)}, dtype="f16").total.overflow == 1


@pytest.mark.parametrize(
    ("values", "dtype", "finding_id", "other", "is_advised"),
    [
        ([1e6, 0.5], "f16", "overflow", "bf16", True),
        ([-3.4e38, 0.5], "f16", "overflow", "bf16", False),
        ([1e-20, 0.5], "f16", "underflow", "bf16", True),
        ([1e-60, 0.5], "f16", "underflow", "bf16", False),
        (range(1000, 1100), "bf16", "integers-collide", "f32", True),
        (range(1_700_000_000, 1_700_000_100), "bf16", "integers-collide", "f32", False),
    ],
)
def test_a_format_is_advised_only_if_it_holds_the_values(
    values, dtype, finding_id, other, is_advised
):
    findings = bf16cli.scan(np.array(values, float), dtype=dtype).findings
    (finding,) = (finding for finding in findings if finding.id == finding_id)
    assert (other in finding.message) == is_advised
