"""Assertions for a kernel's tests. They need no tolerance, and a failure says where and why."""

from collections.abc import Callable
from typing import Any, TypeVar, Unpack

from bf16cli.commands.check.api import CheckReport, judge_op
from bf16cli.commands.check.options import CheckKeywords
from bf16cli.commands.compare.api import CheckpointReport, judge_pair
from bf16cli.commands.compare.options import CompareKeywords
from bf16cli.commands.match.api import MatchReport, match
from bf16cli.commands.match.options import MatchKeywords
from bf16cli.errors import InputError, ShapeError
from bf16cli.options.keywords import Data
from bf16cli.report.base import Report

__all__ = ["assert_close", "assert_correct", "assert_matches"]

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


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *inputs: Any,
    msg: _Message = None,
    **options: Unpack[MatchKeywords],
) -> MatchReport:
    """Asserts that `kernel` computes what `reference` does on `inputs`, gradients too.

    Every output is judged, the gradient of each input and parameter that requires one, and each
    tensor that either side changes in place. Both sides get copies, so the inputs never change.

    Args:
        kernel: Any function or module, on any device. Bind keywords with `functools.partial`.
        reference: A function or a module in plain PyTorch. It is run in f64.
        inputs: Tensors, numbers, or trees of them.
        strict: Also fail a kernel that rounds its steps. Use it for one that computes in f32.
        allow: Causes that are meant: "tf32-inputs", "bf16-accumulator" or "f16-accumulator".
        sweep: Also try other scales, an offset, outliers, a zero row and other strides, and call
            the kernel twice to find a race.
        vary_sizes: The lengths of the axes that the sweep may shorten, such as `(128, 96)`.
        top: How many of the worst elements a failure lists.
        msg: A line to put before a failure's message, or a function that rewrites the message.

    Returns:
        The report of `bf16cli.match`. Its `findings` say if the pass is weak or incomplete.
    """
    return _held(lambda: match(kernel, reference, *inputs, **options), msg)


def assert_correct(
    name: str, /, *inputs: Data, got: Data, msg: _Message = None, **options: Unpack[CheckKeywords]
) -> CheckReport:
    """Asserts that `got` is what a correct kernel for this op gives on `inputs`, in shape too.

    Args:
        name: An op that `bf16cli.list_ops()` lists, or a formula such as "silu(a)*b".
        inputs: The op's inputs. A formula takes one mapping from its names to their values.
        got: The kernel's output. It is judged in its own dtype, unless `dtype` names another.
        backward, grad: Judge the gradient, for this incoming gradient.
        strict: Also fail a loss of accuracy that the frameworks have too.
        allow: Causes that are meant, such as "tf32-inputs". Any other fault still fails.
        rtol, atol, max_ulp: A tolerance of your own, in place of the error bound.
        msg: A line to put before a failure's message, or a function that rewrites the message.
        options: The op's parameters, such as `eps`, and the other options of `bf16 check`.

    Returns:
        The report of `bf16cli.check`.

    >>> assert_correct("relu", [-1.0, 2.0], got=[0.0, 2.0]).verdict
    'exact'
    """
    return _held(lambda: judge_op(name, inputs, got, options, wants_equal_shapes=True), msg)


def assert_close(
    got: Data, reference: Data, *, msg: _Message = None, **options: Unpack[CompareKeywords]
) -> CheckReport | CheckpointReport:
    """Asserts that `got` is as near to a wider `reference` as its format allows, and of its shape.

    Args:
        got: An array, a tree of arrays or a checkpoint. Each array is judged in its own dtype,
            unless `dtype` names another.
        reference: The same in f32 or f64. Do not round it to the dtype of `got`.
        baseline: A result that you trust, in the dtype of `got`, which may then have as much error.
        strict: Also fail a loss of accuracy that the frameworks have too.
        allow: Causes that are meant. Any other fault still fails.
        rtol, atol, max_ulp: A tolerance of your own, in place of the error bound.
        max_error: A limit on the relative L2 error, in place of the verdict.
        msg: A line to put before a failure's message, or a function that rewrites the message.
        options: The other options of `bf16 compare`.

    Returns:
        The report of `bf16cli.compare`.
    """
    return _held(lambda: judge_pair(got, reference, options, wants_equal_shapes=True), msg)
