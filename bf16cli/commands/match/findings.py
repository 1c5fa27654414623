"""What a verdict of `match` does not cover, and how much a pass is worth."""

from collections.abc import Iterator, Sequence

import torch

from bf16cli.commands.match import thresholds
from bf16cli.commands.match.errors import Errors
from bf16cli.commands.match.expectation import Expectation
from bf16cli.commands.match.pairing import dtype_name
from bf16cli.commands.match.partners import have_same_values
from bf16cli.commands.match.record import LineCause
from bf16cli.commands.match.results import Results, Role, name_of
from bf16cli.dispatch.values import finite_part
from bf16cli.report.ids import Id
from bf16cli.report.records import Finding
from bf16cli.text import listed, percent


def not_examined(first: Results, got: Results) -> Iterator[Finding]:
    if names := _without_gradient(first, got):
        message = f"No gradient was judged for {listed(names)}, since {_why_no_gradient(first)}."
        yield Finding(Id.NOT_EXAMINED, len(names), message)
    if names := sorted((got.differentiable & first.outputs.keys()) - first.differentiable):
        message = (
            f"The kernel's {listed(names)} has a gradient, and the reference's has none, so that"
            " was not judged. Detach it on both sides, or on neither."
        )
        yield Finding(Id.NOT_EXAMINED, len(names), message)
    if names := first.other_state:
        message = (
            f"The reference also sets {listed(names)}, which was not judged. To judge state, keep"
            " it in a buffer, or return it."
        )
        yield Finding(Id.NOT_EXAMINED, len(names), message)


def _without_gradient(first: Results, got: Results) -> list[str]:
    """The tensors that require a gradient, and did not get one on both sides."""
    if first.upstream and not got.has_backward:
        return []  # The kernel fails for the output that has no gradient.
    wanting = [name for side in (first, got) for name, t in side.given.items() if t.requires_grad]
    on_both = first.tensors.keys() & got.tensors.keys()
    return [name for name in dict.fromkeys(wanting) if (Role.GRADIENT, name) not in on_both]


def _why_no_gradient(first: Results) -> str:
    if not torch.is_grad_enabled():
        return "gradients are turned off"
    if not first.upstream:
        return "no output of the reference has a gradient"
    return "the other side has no such tensor that requires one"


def other_dtypes(first: Results, results: Sequence[Errors]) -> Iterator[Finding]:
    for result in results:
        name, mine, theirs = name_of(result.key), result.got, first.tensors.get(result.key)
        if mine.dtype is torch.float64:
            message = f"{name} is f64, but is held only to the precision of f32."
            yield Finding(Id.OTHER_DTYPE, 1, message)
        elif theirs is not None and theirs.dtype != mine.dtype and not theirs.is_complex():
            message = (
                f"{name} is {dtype_name(mine)} and is judged so, though the reference's is"
                f" {dtype_name(theirs)}."
            )
            yield Finding(Id.OTHER_DTYPE, 1, message)


def weak_test(results: Sequence[Errors], rounded: Sequence[Errors]) -> Iterator[Finding]:
    """Names the results that would have passed with a large error too."""
    for result in results:
        if result.key not in result.expectation.exact or not result.errors.numel():
            continue
        name, exact = name_of(result.key), result.exact32
        if result.is_float and not finite_part(exact).numpy().any():
            message = f"The pass is weak: {name} holds no finite value but 0. Try other inputs."
            yield Finding(Id.WEAK_TEST, 1, message)
            continue
        if (share := result.passing_error(result in rounded)) > thresholds.WEAK:
            size = f"an error of {percent(share)}" if share < 1 else "an error as large as itself"
            message = (
                f"The pass is weak: on these inputs the reference cancels or flips so much that"
                f" {name} would pass with {size}. Try other inputs."
            )
            yield Finding(Id.WEAK_TEST, 1, message)


def rounded_constants(changes: Sequence[str]) -> Iterator[Finding]:
    if changes:
        message = (
            f"The kernel behaves as if {listed(changes)}. That is a rounding to 16 bits, as JAX"
            " makes of a constant, so it passes. If it matters, compute that step in f32."
        )
        yield Finding(Id.ROUNDED_CONSTANT, len(changes), message)


def differing_parameters(expectation: Expectation, got: Results) -> LineCause | None:
    theirs = expectation.first.given
    names = [n for n, t in got.given.items() if n in theirs and not have_same_values(t, theirs[n])]
    message = (
        f"The two sides hold other values in {listed(names)}. Give them the same, as"
        " kernel.load_state_dict(reference.state_dict()) does."
    )
    return LineCause(Id.PARAMETERS_DIFFER, None, None, message) if names else None
