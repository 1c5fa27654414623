"""Every use of PyTorch's private names. Look here first when a new PyTorch breaks something."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

# The method of nn.Module through which to(), half() and cuda() change its tensors.
CONVERTING_METHOD = "_apply"
# The module whose import loads torch.compile's machinery.
COMPILER = "torch._dynamo"
# The function through which every backward pass starts.
BACKWARD_ENTRY = "_engine_run_backward"
# The op that to() and autocast run.
CAST_OP = torch.ops.aten._to_copy.default

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, every aten op of this thread goes through `intercept`."""

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Split ops such as linear, so that every mode sees the same ops.
        if arrives_whole(op):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        return self.intercept(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """If this were true, PyTorch would spend seconds loading its compiler to turn it off."""
        return False


class Bystander(Interceptor):
    """A mode for a script's own run. It splits no op, and lets the compiler and subclasses work."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_own_kernels, types)) or is_higher_order(op):
            return op(*args, **(kwargs or {}))
        return self.intercept(op, args, kwargs or {})

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def attach(self) -> None:
        """Unlike `with`, this sets none of the flags by which PyTorch changes its ways."""
        torch._C._push_on_torch_dispatch_stack(self)

    def detach(self) -> bool:
        """False if it is not this thread's innermost mode, and so stays."""
        if is_innermost := _get_current_dispatch_mode() is self:
            torch._C._pop_torch_dispatch_stack(None)
        return is_innermost


def never_compile(function: _Function) -> _Function:
    """Nor what it calls. Unlike torch.compiler.disable, this does not load the compiler."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


never_compile(Interceptor.__torch_dispatch__)
never_compile(Bystander.__torch_dispatch__)


def is_higher_order(op: Any) -> bool:
    """Whether it takes functions as arguments, as flex_attention and cond do."""
    return isinstance(op, torch._ops.HigherOrderOperator)


def arrives_whole(op: Any) -> bool:
    """Whether it is a composite op, which PyTorch splits into others except in inference mode."""
    return bool(torch.is_inference_mode_enabled() and not is_higher_order(op) and _is_composite(op))


@cache
def _is_composite(op: Any) -> bool:
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that the op may write to."""
    # Batch norm's schema does not declare that it updates the running statistics.
    is_batch_norm = "batch_norm" in op.__name__
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (is_batch_norm and argument.name in ("running_mean", "running_var"))
    )


def has_own_kernels(kind: type) -> bool:
    """Whether a subclass of Tensor computes its ops itself, as a wrapper of tensors does."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def as_base_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without autograd and without the behaviour of a subclass."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.data


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The L2 norm of each in f32, in as few kernels as the device allows."""
    return list(torch._foreach_norm(tensors, dtype=torch.float32))


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which it is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_transformed() -> bool:
    """Whether vmap, torch.func.grad or the like is running, so that tensors hide their memory."""
    return bool(torch._C._are_functorch_transforms_active())


def is_making_a_graph() -> bool:
    """Whether torch.jit, torch.fx or a CUDA graph is running the code only to record its ops."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return True
    file = torch.nn.Module.__call__.__code__.co_filename
    return bool(torch.jit.is_tracing() or file == torch.fx._symbolic_trace.__file__)


def is_replica(module: torch.nn.Module) -> bool:
    """Whether it is one of the copies that DataParallel runs."""
    return bool(vars(module).get("_is_replica"))


def is_compiled(model: torch.nn.Module) -> bool:
    """Whether torch.compile has wrapped it or one of its modules."""
    return any(hasattr(m, "_orig_mod") or m._compiled_call_impl for m in model.modules())


def on_compiling(callback: Callable[[], None]) -> Callable[[], None]:
    """Calls back whenever the loaded compiler starts on a function. Returns what ends that."""
    compiler = sys.modules[COMPILER]
    # The compiler holds a lock meanwhile, and would wait for itself if it started on the callback.
    registered = compiler.on_compile_start(never_compile(lambda *_: callback()))
    callbacks = compiler.callback_handler.start_callbacks
    return lambda: callbacks.remove(registered) if registered in callbacks else None


def without_modes() -> Any:
    """A context in which the modes that are on now, such as a FLOP counter, see nothing."""
    return _disable_current_modes()


def unintercepted() -> Any:
    """A context in which ops go straight to their kernels."""
    return torch._C._DisableTorchDispatch()


def uncompiled(function: Callable[[], Any]) -> Any:
    """Calls it with torch.compile turned off, if anything has loaded the compiler."""
    if COMPILER not in sys.modules:
        return function()
    with torch.compiler.set_stance("force_eager"):
        return function()


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it is autograd's stand-in for a gradient of zeros, which has no memory."""
    return bool(tensor._is_zerotensor())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last, which is the running op's."""
    return int(torch.autograd._get_sequence_nr()) - 1


@contextmanager
def wrapped_gradient_hooks(
    weights: list[torch.Tensor], wrapper: Callable[[Callable[[], Any], Any], Any]
) -> Iterator[None]:
    """Meanwhile, each of the weights' hooks runs as `wrapper(run_the_hook, the_gradient)`."""

    def wrapped(hook: Callable[[Any], Any], gets_weight: bool, given: Any) -> Any:
        return wrapper(partial(hook, given), given.grad if gets_weight else given)

    replaced = [
        (hooks, key, hook, gets_weight)
        for weight in weights
        for gets_weight, hooks in enumerate(
            (weight._backward_hooks, weight._post_accumulate_grad_hooks)
        )
        if hooks
        for key, hook in hooks.items()
    ]
    for hooks, key, hook, gets_weight in replaced:
        hooks[key] = partial(wrapped, hook, bool(gets_weight))
    try:
        yield
    finally:
        for hooks, key, hook, _ in replaced:
            # A hook may have removed itself.
            if key in hooks:
                hooks[key] = hook


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
