"""Assertions for a kernel's tests. They need no tolerance, and a failure says where and why."""

from collections.abc import Callable
from typing import TypeVar, Unpack

from bf16cli.commands.check.api import CheckReport, judge_op
from bf16cli.commands.check.options import CheckKeywords
from bf16cli.commands.compare.api import CheckpointReport, judge_pair
from bf16cli.commands.compare.options import CompareKeywords
from bf16cli.errors import InputError, ShapeError
from bf16cli.options.keywords import Data
from bf16cli.report.base import Report

__all__ = ["assert_close", "assert_correct"]

# pytest and unittest each leave this module's frames out of a traceback.
__tracebackhide__ = __unittest = True

_Report = TypeVar("_Report", bound=Report)
# A line to put before a failure's message, or a function that rewrites the message.
_Message = str | Callable[[str], str] | None


def _failure(text: str, msg: _Message) -> AssertionError:
    return AssertionError(msg(text) if callable(msg) else f"{msg}\n{text}" if msg else text)


def _held(judge: Callable[[], _Report], msg: _Message) -> _Report:
    try:
        report = judge()
    except ShapeError as error:
        raise _failure(str(error), msg) from None
    except InputError as error:
        # The fault is in the test's own call, so the frames below it only distract.
        raise error.with_traceback(None) from None
    if not report.passed:
        raise _failure("\n".join([str(report), *(f"Note: {n}" for n in report.notes)]), msg)
    return report


def assert_correct(
    name: str, /, *inputs: Data, got: Data, msg: _Message = None, **options: Unpack[CheckKeywords]
) -> CheckReport:
    """Asserts that `got` is what a correct kernel for this op gives on `inputs`, in shape too.

    It takes what `bf16cli.check` takes, a formula with a mapping too, and returns its report.
    `msg` is a line to put before a failure's message, or a function that rewrites the message.

    >>> assert_correct("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    return _held(lambda: judge_op(name, inputs, got, options, wants_equal_shapes=True), msg)


def assert_close(
    got: Data, reference: Data, *, msg: _Message = None, **options: Unpack[CompareKeywords]
) -> CheckReport | CheckpointReport:
    """Asserts that `got` is as near to a wider `reference` as its format allows, and of its shape.

    It takes what `bf16cli.compare` takes, and `msg` as `assert_correct` does, and returns a report.
    """
    return _held(lambda: judge_pair(got, reference, options, wants_equal_shapes=True), msg)
