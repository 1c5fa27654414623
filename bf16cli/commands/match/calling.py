"""Calls a kernel or a reference, forward and backward, and names all that comes of it."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16cli.commands.match import partners
from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.copies import Copies, require_plain
from bf16cli.commands.match.results import Results, Role
from bf16cli.dispatch.private import is_zero_tensor
from bf16cli.dispatch.source import call_as_outermost
from bf16cli.dispatch.unpacking import leaves_by_path, tensors_within
from bf16cli.dispatch.values import have_same_bits, is_float8
from bf16cli.errors import InputError

# For the gradients that flow into the outputs. A test is unlikely to have used it for its inputs.
_SEED = 0x6AD1E47
_Modes = Sequence[AbstractContextManager[Any]]


def call(
    callee: Callee,
    inputs: Mapping[str, Any],
    first: Results | None = None,
    modes: _Modes = (),
    device: Any = None,
) -> Results:
    """Runs the callee on copies, and then its backward pass if it has one. Both run under `modes`.

    `first` has the results of the reference's first run. They give the names, and the gradients
    that flow into the outputs.
    """
    given, copies = _by_name(callee, inputs), Copies(device)
    own_inputs = copies.of(dict(inputs))
    before, bound = _contents(own_inputs), callee.bound(list(own_inputs.values()), copies)
    attributes = {} if first else callee.attributes()
    outputs = _as_tensors(leaves_by_path(_under(modes, bound)))
    after = _contents(own_inputs)
    # What it has put into the lists, dicts and objects that it was given.
    replaced = _as_tensors(_new_leaves(before, after))

    # Name everything as the first run did.
    leaves = {name: copies.leaves[id(t)] for name, t in given.items() if id(t) in copies.leaves}
    captured = _captured_leaves(outputs, leaves)
    given, leaves = given | captured, leaves | captured
    if first is not None:
        outputs = partners.renamed(outputs, partners.of_outputs([*outputs], [*first.outputs]))
        names = partners.of_tensors(given, first.given)
        given, leaves = partners.renamed(given, names), partners.renamed(leaves, names)

    upstream = _draw_upstream(outputs) if first is None else first.upstream
    results = Results({(Role.OUTPUT, name): t for name, t in outputs.items()}, upstream, given)
    results.differentiable = frozenset(name for name, t in outputs.items() if t.requires_grad)
    if leaves and upstream and all(_takes(outputs.get(name), upstream[name]) for name in upstream):
        _add_gradients(results, leaves, modes)

    results.removed = frozenset(before.keys() - after.keys())
    results.other_state = [] if first else list(_new_leaves(attributes, callee.attributes()))
    _add_changes_in_place(results, replaced, copies, first)
    return results


def _under(modes: _Modes, function: Callable[[], Any]) -> Any:
    with ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        return call_as_outermost(function)


def _add_gradients(results: Results, leaves: Mapping[str, Tensor], modes: _Modes) -> None:
    outputs, upstream = results.outputs, results.upstream
    if not modes:
        # A kernel's backward pass may overwrite an output that it saved.
        results.tensors = {key: tensor.detach().clone() for key, tensor in results.tensors.items()}
    backward = partial(
        torch.autograd.grad,
        [outputs[name] for name in upstream],
        list(leaves.values()),
        [gradient.to(outputs[name], copy=True) for name, gradient in upstream.items()],
        allow_unused=True,
    )
    for (name, leaf), gradient in zip(leaves.items(), _under(modes, backward), strict=True):
        is_zero = gradient is None or is_zero_tensor(gradient)
        dense = torch.zeros_like(leaf) if is_zero else gradient.to_dense()
        results.tensors[Role.GRADIENT, name] = dense
    results.has_backward = True


def _add_changes_in_place(
    results: Results, replaced: Mapping[str, Tensor], copies: Copies, first: Results | None
) -> None:
    """A given tensor is a result if this call or the first changed it. A new entry is an output."""
    given = results.given
    results.spilled = [name for name, tensor in given.items() if copies.has_spilled(tensor)]
    results.tensors |= {(Role.OUTPUT, n): t for n, t in replaced.items() if n not in given}
    for name, tensor in given.items():
        now = replaced.get(name, copies.tensors.get(id(tensor)))
        is_expected = first is not None and (Role.IN_PLACE, name) in first.tensors
        if now is not None and (is_expected or not have_same_bits(now, tensor)):
            results.tensors[Role.IN_PLACE, name] = now


def _by_name(callee: Callee, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """A tensor that is given twice keeps its first name."""
    named = tensors_within(dict(inputs), "")
    named += [(f"{name}.grad", t.grad) for name, t in named if t.is_leaf and t.grad is not None]
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in (*named, *callee.held()):
        require_plain(tensor, name)
        is_taken = any(name == other for other, _ in unique.values())
        unique.setdefault(id(tensor), (f"its own {name}" if is_taken else name, tensor))
    return dict(unique.values())


def _contents(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All that the inputs hold, by name, with the `.grad` of each tensor that has one."""
    leaves = leaves_by_path(inputs)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of .grad on any but a leaf.
        gradients = {f"{name}.grad": getattr(leaf, "grad", None) for name, leaf in leaves.items()}
    return leaves | {name: each for name, each in gradients.items() if each is not None}


def _new_leaves(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    return {name: leaf for name, leaf in after.items() if before.get(name) is not leaf}


def _as_tensors(leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    outputs = {}
    for name, value in leaves.items():
        if not isinstance(value, Tensor):
            array = np.asarray(value)
            if array.dtype.kind not in "biufc":
                kind = type(value).__name__
                raise InputError(f"{name} is a {kind}. Return only tensors and numbers.")
            value = torch.from_numpy(array.copy())
        require_plain(value, name)
        outputs[name] = value
    return outputs


def _captured_leaves(
    outputs: Mapping[str, Tensor], known: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The tensors that the outputs depend on and that want a gradient, beside those known."""
    pending = [tensor.grad_fn for tensor in outputs.values()]
    seen, ids, found = set(), set(map(id, known.values())), []
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            if hasattr(node, "variable") and id(node.variable) not in ids:
                found.append(node.variable)
    return {f"{partners.CAPTURED} {number}": leaf for number, leaf in enumerate(found)}


def _draw_upstream(outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Seeded normal values that both 16-bit formats hold."""
    upstream = {}
    for number, (name, output) in enumerate(outputs.items()):
        if output.requires_grad and not is_float8(output):
            generator = torch.Generator().manual_seed(_SEED + number)
            shape = (*output.shape, 2) if output.is_complex() else output.shape
            drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            values = drawn.bfloat16().half().float()
            if values.numel() == 1:
                # A loss gets a gradient that is not 1, since a kernel may forget to multiply by it.
                values.fill_(1.25 + number / 8)
            upstream[name] = torch.view_as_complex(values) if output.is_complex() else values
    return upstream


def _takes(output: Tensor | None, gradient: Tensor) -> bool:
    return output is not None and output.requires_grad and output.shape == gradient.shape
