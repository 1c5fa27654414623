"""Hooks into PyTorch, to notice each call that a script makes of a model."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from inspect import getattr_static
from multiprocessing.process import BaseProcess
from traceback import walk_stack
from types import CodeType, FunctionType
from typing import Any, Protocol

import torch
from torch.nn import Module

from bf16cli.commands.trace.script.importing import once_imported
from bf16cli.dispatch.patching import patched
from bf16cli.dispatch.private import (
    COMPILER,
    is_in_backward_pass,
    is_making_a_graph,
    is_replica,
    on_compiling,
)
from bf16cli.dispatch.source import first_argument, is_torch_or_bf16cli_file, is_users_file
from bf16cli.dispatch.switches import is_examining
from bf16cli.dispatch.values import tensors_in

# How long a thread waits for another's model call, before it assumes that the two wait for each
# other. It then runs unexamined, and the report says so.
_WAIT_SECONDS = 10
# These methods are examined as a whole. Others may train or save, and must not be run again.
_FORWARD_METHODS = ("encode", "decode")


class ModelCallListener(Protocol):
    def is_call(self, model: Module, args: Any, kwargs: Any, method: Any) -> bool:
        """Whether this `encode` or `decode` is a model call, and not code between calls."""

    def on_call(
        self, model: Module, args: Any, kwargs: Any, method: Any, run: Callable[[], Any]
    ) -> Any:
        """The script calls a model, or else that method of it. Return what `run` does."""

    def missed(self, message: str) -> None:
        """The script runs a model in a way that cannot be seen. A forked child says so too."""


def _is_model(module: Module) -> bool:
    """False for PyTorch's own losses, transforms or parametrisations."""
    home = type(module).__module__
    if home.startswith("torch.nn.utils"):
        return False
    is_pytorchs = home.partition(".")[0] in ("torch", "torchvision", "torchaudio")
    has_weights = next(module.parameters(), None) is not None
    return has_weights or not is_pytorchs or any(map(_is_model, module.children()))


def _unexamined_method(
    called: Module, is_whole: bool, drivers: Container[tuple[int, str]]
) -> str | None:
    """The name of the outermost model method that is on the stack without being examined.

    `called` is the module that is about to run, and `is_whole` is false if only its `encode` or
    `decode` is. `drivers` has the owner's id and the name of each method that is known to be code
    between calls.
    """
    running: list[tuple[Module, str]] = []
    for frame, _ in walk_stack(sys._getframe()):
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        # A frame's variables are read only for a method, since reading them keeps them alive.
        if name != "forward" and (is_torch_or_bf16cli_file(file) or not _is_in_class(frame.f_code)):
            continue
        owner = first_argument(frame)
        if not (isinstance(owner, Module) and hasattr(type(owner), name) and _is_model(owner)):
            continue
        # These only drive model calls, as a script does: a trial to find a shape, or a loop over
        # tokens. A library's loop also calls the model's parts, such as its encoder.
        is_loop = name == "generate" and (owner is called or not is_users_file(file))
        if is_loop or name == "__init__" or (id(owner), name) in drivers:
            running = [method for method in running if method[1] == "forward"]
        elif name == "forward" or not (is_whole and owner is called):
            running.append((owner, name))
    return f"{type(running[-1][0]).__name__}.{running[-1][1]}()" if running else None


def _is_in_class(code: CodeType) -> bool:
    return "." in code.co_qualname.rpartition("<locals>.")[2]


def _with_globals_of(hooked: Callable[..., Any], plain: FunctionType) -> Any:
    """A wrapper that calls `hooked`, and has the globals of the `plain` method.

    TorchScript compiles a wrapped method's source, but looks its names up in the wrapper.
    """

    def method(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        return hooked(module, *args, **kwargs)

    wrapper = FunctionType(method.__code__, plain.__globals__, closure=method.__closure__)
    return update_wrapper(wrapper, plain)


class ModelCallHooks:
    """Tells a listener of each outermost model call of this process."""

    def __init__(self, listener: ModelCallListener) -> None:
        self._listener, self._process = listener, os.getpid()
        self._thread = threading.local()
        # A model's tensors are swapped while it is examined, so the calls of threads take turns.
        self._turn = threading.Lock()
        self._running: Module | None = None
        self._undo = ExitStack()
        self._is_installed = False

    def _is_outside(self) -> bool:
        """Whether this thread is in no model call, nor repeating one for gradient checkpointing."""
        is_inside = hasattr(self._thread, "is_inside") or is_in_backward_pass() or is_examining()
        return self._is_installed and not is_inside

    def _note_forked_call(self, module: Module) -> None:
        """In a data loader's worker, a module without weights only prepares the data."""
        if torch.utils.data.get_worker_info() is None or any(True for _ in module.parameters()):
            self._listener.missed("A model was called in a forked process, and was not examined.")

    def _is_outermost(self, module: Module) -> bool:
        if not self._is_outside() or is_making_a_graph() or not _is_model(module):
            return False
        if os.getpid() != self._process:
            self._note_forked_call(module)
            return False
        # A model may run its parts, or copies of them, in other threads, as DataParallel does.
        running = self._running
        if running is None or running is module:
            return True
        return not is_replica(module) and all(part is not module for part in running.modules())

    def _takes_turn(self, module: Module) -> bool:
        """Waits for the lock, but not while another model holds it: that may be waiting for us."""
        while not self._turn.acquire(timeout=_WAIT_SECONDS):
            if self._running not in (module, None):
                self._listener.missed(
                    f"{type(module).__name__} was called while another thread was in a model call,"
                    " and was not examined."
                )
                return False
        return True

    @contextmanager
    def _inside(self, module: Module) -> Iterator[bool]:
        """Gives whether this thread got its turn."""
        has_turn, self._thread.is_inside = self._takes_turn(module), True
        try:
            if has_turn:
                self._running = module
            yield has_turn
        finally:
            del self._thread.is_inside
            if has_turn:
                self._running = None
                self._turn.release()

    def _call_with_listener(
        self, module: Module, call: Callable[..., Any], args: Any, kwargs: Any, name: str | None
    ) -> Any:
        drivers, is_whole = getattr(self._thread, "drivers", ()), name not in _FORWARD_METHODS
        with self._inside(module) as has_turn:
            if not has_turn:
                return call(module, *args, **kwargs)
            if is_whole or self._listener.is_call(module, args, kwargs, call):
                if method := _unexamined_method(module, is_whole, drivers):
                    self._listener.missed(
                        f"{method} was called directly, so only the modules that it calls were"
                        " examined, one by one. Have a module's forward run it, and write model(x)."
                    )
                run = partial(call, module, *args, **kwargs)
                return self._listener.on_call(module, args, kwargs, call if name else None, run)
        self._thread.drivers = (*drivers, (id(module), name))
        try:
            return call(module, *args, **kwargs)
        finally:
            self._thread.drivers = drivers

    def _hooked(self, call: Any, name: str | None = None) -> Any:
        """`name` is that of the method, unless it is PyTorch's own `__call__`."""

        def calling(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or (name in _FORWARD_METHODS and not tensors_in((args, kwargs)))
                or not self._is_outermost(module)
            ):
                return call(module, *args, **kwargs)
            return self._call_with_listener(module, call, args, kwargs, name)

        return calling

    def _hook_methods(self, kind: type) -> None:
        for name in ("__call__", *_FORWARD_METHODS):
            plain = getattr_static(kind, name, None)
            # One that is inherited from a module is hooked already.
            if isinstance(plain, FunctionType) and not is_torch_or_bf16cli_file(
                plain.__code__.co_filename
            ):
                hooked = _with_globals_of(self._hooked(plain, name), plain)
                self._undo.enter_context(patched(kind, name, hooked))

    def _hook_processes(self) -> None:
        """A forked child keeps the hooks, but one that starts a new Python does not."""
        start = BaseProcess.start

        def starting(process: BaseProcess) -> None:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            start(process)
            how = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
            if how != "fork" and not caller.startswith("torch.utils.data"):
                self._listener.missed(
                    "The script starts another Python, and a model call there cannot be seen."
                )

        self._undo.enter_context(patched(BaseProcess, "start", starting))

    def _hook_subclasses(self, kind: type) -> None:
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            self._hook_methods(subclass)
            self._hook_subclasses(subclass)

    @contextmanager
    def installed(self) -> Iterator[None]:
        def on_subclass(kind: Any, /, **keywords: Any) -> None:
            super(Module, kind).__init_subclass__(**keywords)
            self._hook_methods(kind)

        with self._undo as undo:
            undo.enter_context(patched(Module, "__call__", self._hooked(Module.__call__)))
            undo.enter_context(patched(Module, "__init_subclass__", classmethod(on_subclass)))
            self._hook_subclasses(Module)
            self._hook_processes()
            undo.callback(once_imported(COMPILER, self._hook_compiler))
            undo.callback(setattr, self, "_is_installed", False)
            self._is_installed = True
            yield

    def _hook_compiler(self) -> None:
        self._undo.callback(on_compiling(self._note_compiling))

    def _note_compiling(self) -> None:
        if self._is_outside() and os.getpid() == self._process:
            self._listener.missed(
                "The script runs a compiled function, and a model call inside one cannot be seen."
                " Set TORCH_COMPILE_DISABLE=1 to have those examined too."
            )
