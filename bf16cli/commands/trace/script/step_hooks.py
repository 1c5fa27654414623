"""Hooks into PyTorch, to notice a script's backward passes and its optimizers' steps."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from traceback import walk_stack
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bf16cli.dispatch.patching import patched
from bf16cli.dispatch.private import (
    is_in_backward_pass,
    is_making_a_graph,
    is_transformed,
    never_compile,
)
from bf16cli.dispatch.switches import is_examining
from bf16cli.dispatch.values import tensors_in

_GRAD_ARGUMENTS = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph")


def _is_for_an_update(given: dict[str, Any]) -> bool:
    """Whether a call of `autograd.grad` stands in for `backward`: it is the last on its graph."""
    if any(given.get(name) for name in ("retain_graph", "create_graph", "is_grads_batched")):
        return False
    has_weights = any(isinstance(t, torch.nn.Parameter) for t in tensors_in(given.get("inputs")))
    return has_weights and bool(tensors_in(given.get("outputs")))


class StepListener(Protocol):
    def on_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], Any]) -> Any:
        """The script goes backward from `losses`, whose gradients are `seeds`.

        Return what `run` does: nothing, or else the weights' gradients from `autograd.grad`.
        """

    def on_grad(self, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        """The script calls `autograd.grad` for some other purpose. Return what `run` does."""

    def on_scale(self, loss: Any) -> None:
        """A GradScaler is about to scale this loss."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        """A closure makes the step's model calls and its backward pass."""

    def after_step(self, optimizer: Optimizer, is_skipped: bool) -> None:
        """For a step that a GradScaler skips, `before_step` may not have been called."""


class StepHooks:
    def __init__(self, listener: StepListener) -> None:
        self._listener, self._process = listener, os.getpid()
        # The frame of the step that is running. One optimizer may step another.
        self._stepping: FrameType | None = None
        self._steps = 0
        # A function mode makes PyTorch enter backward() and grad() twice.
        self._threads_inside: set[int] = set()

    def _is_scripts_step(self) -> bool:
        """An optimizer may step inside a backward pass, from a weight's hook."""
        if torch.compiler.is_compiling() or is_transformed() or is_making_a_graph():
            return False
        return not is_examining() and os.getpid() == self._process

    def _is_scripts_own(self) -> bool:
        return self._is_scripts_step() and not (
            threading.get_ident() in self._threads_inside or is_in_backward_pass()
        )

    def _once(self, function: Callable[..., Any], *args: Any) -> Any:
        self._threads_inside.add(threading.get_ident())
        try:
            return function(*args)
        finally:
            self._threads_inside.discard(threading.get_ident())

    @never_compile
    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_scripts_step():
            return
        frame = sys._getframe(1)
        # The frame of a step that raised an error is no longer on the stack.
        if self._stepping is None or all(f is not self._stepping for f, _ in walk_stack(frame)):
            self._stepping = frame
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._listener.before_step(optimizer, has_closure)

    @never_compile
    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._is_scripts_step() and sys._getframe(1) is self._stepping:
            self._stepping, self._steps = None, self._steps + 1
            # A fused optimizer is told of an overflow, and skips the step itself.
            self._listener.after_step(optimizer, bool(getattr(optimizer, "found_inf", False)))

    @contextmanager
    def installed(self) -> Iterator[None]:
        listener, backward, grad = self._listener, torch.autograd.backward, torch.autograd.grad
        scale, step = GradScaler.scale, GradScaler.step

        @wraps(backward)
        @never_compile
        def going_backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            run = partial(backward, tensors, *args, **kwargs)
            if not self._is_scripts_own() or not (losses := tensors_in(tensors)):
                return run()
            seeds = args[0] if args else kwargs.get("grad_tensors")
            seeds = [seeds] if torch.is_tensor(seeds) else seeds
            return self._once(listener.on_backward, losses, seeds, run)

        @wraps(grad)
        @never_compile
        def differentiating(*args: Any, **kwargs: Any) -> Any:
            run = partial(grad, *args, **kwargs)
            if not self._is_scripts_own():
                return run()
            given = dict(zip(_GRAD_ARGUMENTS, args, strict=False)) | kwargs
            if not _is_for_an_update(given):
                return self._once(listener.on_grad, args, kwargs, run)
            seeds = given.get("grad_outputs")
            seeds = [seeds] if torch.is_tensor(seeds) else seeds
            return self._once(listener.on_backward, tensors_in(given["outputs"]), seeds, run)

        @wraps(scale)
        @never_compile
        def scaling(scaler: GradScaler, outputs: Any) -> Any:
            if self._is_scripts_own() and scaler.is_enabled():
                listener.on_scale(outputs)
            return scale(scaler, outputs)

        @wraps(step)
        @never_compile
        def stepping(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            steps, returned = self._steps, step(scaler, optimizer, *args, **kwargs)
            is_seen = isinstance(optimizer, Optimizer) and self._is_scripts_own()
            if is_seen and self._steps == steps and scaler.is_enabled():
                listener.after_step(optimizer, is_skipped=True)
            return returned

        with ExitStack() as undo:
            undo.enter_context(patched(torch.autograd, "backward", going_backward))
            undo.enter_context(patched(torch.autograd, "grad", differentiating))
            undo.enter_context(patched(GradScaler, "scale", scaling))
            undo.enter_context(patched(GradScaler, "step", stepping))
            undo.callback(register_optimizer_step_pre_hook(self._before_step).remove)
            undo.callback(register_optimizer_step_post_hook(self._after_step).remove)
            yield
