"""Watches a script for the calls of its models."""

import os
import sys
import threading
from collections.abc import Callable
from traceback import walk_stack
from typing import Any, Protocol

import torch
from torch.nn import Module

from bf16cli.tracing.private import is_in_backward_pass, is_replica, on_compiling

# In seconds. A call of a model of 135M weights takes about 2 s to measure and explain.
_PATIENCE = 10


class Watcher(Protocol):
    def before(self, model: Module, args: Any, kwargs: Any) -> None:
        """The script is about to call a model."""

    def after(self, model: Module, output: Any) -> None:
        """That call has returned."""

    def missed(self, message: str) -> None:
        """The script runs a model in a way that cannot be seen."""


def _is_model(module: Module) -> bool:
    """Not one of PyTorch's own losses, transforms or parametrisations."""
    home = type(module).__module__
    if home.startswith("torch.nn.utils"):
        return False
    is_stock = home.partition(".")[0] in ("torch", "torchvision", "torchaudio")
    has_weights = next(module.parameters(), None) is not None
    return has_weights or not is_stock or any(map(_is_model, module.children()))


def _called_directly() -> Module | None:
    """The module whose forward() is running, though nothing has called the module."""
    for frame, _ in walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(owner, Module) and _is_model(owner):
                return owner
    return None


class CallWatch:
    """Tells a watcher of each outermost model call of this process."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._process = watcher, os.getpid()
        self._thread = threading.local()
        # A model's tensors are swapped while it is examined, so the calls of threads take turns.
        self._turn = threading.Lock()
        self._running: Module | None = None

    def _is_outside(self) -> bool:
        """Gradient checkpointing repeats calls in the backward pass, and they are no new ones."""
        if hasattr(self._thread, "is_inside") or is_in_backward_pass():
            return False
        # A data loader's forked worker may call modules of its own.
        return os.getpid() == self._process

    def _is_outermost(self, module: Module) -> bool:
        if not self._is_outside() or torch.jit.is_tracing() or not _is_model(module):
            return False
        # A model may run its parts, or copies of them, in other threads, as DataParallel does.
        running = self._running
        if running is None or running is module:
            return True
        return not is_replica(module) and all(part is not module for part in running.modules())

    def _takes_turn(self, module: Module) -> bool:
        """It gives up on a call of another model, which may itself be waiting for this one."""
        while not self._turn.acquire(timeout=_PATIENCE):
            if self._running not in (module, None):
                self._watcher.missed(
                    f"{type(module).__name__} was called while another thread was in a model call,"
                    " and was not examined."
                )
                return False
        return True

    def _watched(self, module: Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        has_turn, self._thread.is_inside = self._takes_turn(module), True
        try:
            if not has_turn:
                return call(module, *args, **kwargs)
            self._running = module
            if (whole := _called_directly()) is not None:
                self._watcher.missed(
                    f"{type(whole).__name__}.forward() was called directly, so only its submodules"
                    " were examined, one by one. Write model(x)."
                )
            self._watcher.before(module, args, kwargs)
            output = call(module, *args, **kwargs)
            self._watcher.after(module, output)
            return output
        finally:
            del self._thread.is_inside
            if has_turn:
                self._running = None
                self._turn.release()

    def start(self) -> None:
        call = Module.__call__

        def calling(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self._is_outermost(module):
                return call(module, *args, **kwargs)
            return self._watched(module, call, args, kwargs)

        Module.__call__ = calling

    def watch_compiler(self) -> None:
        """Call this once PyTorch's compiler is loaded."""
        on_compiling(self._note_compiling)

    def _note_compiling(self) -> None:
        if self._is_outside():
            self._watcher.missed(
                "The script runs a compiled function, and a model call inside one cannot be seen."
                " Set TORCH_COMPILE_DISABLE=1 to have those examined too."
            )
