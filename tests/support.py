"""Paths and small oracles that the tests share."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
FILES = ROOT / "tests" / "data" / "files"
FORMATS = ROOT / "tests" / "data" / "formats"
RECORDINGS = ROOT / "tests" / "conformance" / "recordings"
COMMAND = [sys.executable, "-m", "bf16cli"]

DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}

ALL_DTYPES = {
    **DTYPES,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e3m4": ml_dtypes.float8_e3m4,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


def cast(values, name="bf16"):
    """f32 values rounded by ml_dtypes, as f32."""
    with np.errstate(all="ignore"):
        return np.asarray(values, np.float32).astype(ALL_DTYPES[name]).astype(np.float32)


def from_bits(words, name="bf16"):
    width = np.dtype(ALL_DTYPES[name]).itemsize
    with np.errstate(all="ignore"):
        return np.asarray(words).astype(f"u{width}").view(ALL_DTYPES[name]).astype(np.float32)


def every_value(name="bf16"):
    return from_bits(np.arange(1 << ml_dtypes.finfo(ALL_DTYPES[name]).bits), name)


def steps_apart(first, second, name="bf16"):
    """Representable values between two arrays, with NaN equal to NaN and +0 to -0."""
    ladder = np.unique(every_value(name))
    return np.abs(np.searchsorted(ladder, first) - np.searchsorted(ladder, second))


def assert_same(actual, expected):
    """Equal in value and in the sign of a zero. Any NaN equals any NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number])


def normal(count, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(count)).astype(np.float32)


def ids_of(report):
    return [finding.id for finding in report.findings]


def finding_ids(report):
    return [finding["id"] for finding in report["findings"]]
