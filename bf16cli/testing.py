"""Assertions for a kernel's tests. They need no tolerance, and a failure says where and why."""

from collections.abc import Callable
from typing import TypeVar, Unpack

from bf16cli import CheckpointReport, CheckReport, check, compare
from bf16cli.api.options.judging import CheckOptions, CompareOptions
from bf16cli.api.options.shared import Data
from bf16cli.api.report import Report
from bf16cli.errors import InputError

__all__ = ["assert_close", "assert_correct"]

# pytest and unittest each leave this module's frames out of a traceback.
__tracebackhide__ = __unittest = True

_Report = TypeVar("_Report", bound=Report)


def _held(judge: Callable[[], _Report]) -> _Report:
    try:
        report = judge()
    except InputError as error:
        # The fault is in the test's own call, so the frames below it only distract.
        raise error.with_traceback(None) from None
    if not report.passed:
        raise AssertionError("\n".join([str(report), *(f"Note: {n}" for n in report.notes)]))
    return report


def assert_correct(
    name: str, /, *inputs: Data, got: Data, **options: Unpack[CheckOptions]
) -> CheckReport:
    """Asserts that `got` is what a sound kernel for this op gives on `inputs`.

    It takes what `bf16cli.check` takes, a formula with a mapping too, and returns its report.

    >>> assert_correct("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    return _held(lambda: check(name, *inputs, got=got, **options))


def assert_close(
    got: Data, reference: Data, **options: Unpack[CompareOptions]
) -> CheckReport | CheckpointReport:
    """Asserts that `got` is as near to a wider `reference` as its format allows.

    It takes what `bf16cli.compare` takes, and returns its report.
    """
    return _held(lambda: compare(got, reference, **options))
