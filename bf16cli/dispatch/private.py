"""Every use of PyTorch's private names. Look here first when a new PyTorch breaks something."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The method of nn.Module through which to(), half() and cuda() change its tensors.
CONVERTING_METHOD = "_apply"
# The module whose import loads torch.compile's machinery.
COMPILER = "torch._dynamo"


class Interceptor(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, every aten op of this thread goes through `intercept`."""

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Only in inference mode do composite ops such as linear arrive whole. Split them, so that
        # every mode sees the same ops.
        if torch.is_inference_mode_enabled() and _is_composite(op):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        return self.intercept(op, args, kwargs or {})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """If this were true, PyTorch would spend seconds loading its compiler to turn it off."""
        return False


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


def is_making_a_graph() -> bool:
    """Whether torch.jit or torch.fx is running the model only to record its ops."""
    file = torch.nn.Module.__call__.__code__.co_filename
    return bool(torch.jit.is_tracing() or file == torch.fx._symbolic_trace.__file__)


def is_replica(module: torch.nn.Module) -> bool:
    """Whether it is one of the copies that DataParallel runs."""
    return bool(vars(module).get("_is_replica"))


def on_compiling(callback: Callable[[], None]) -> None:
    """Calls back whenever torch.compile starts on a function. The compiler must be loaded."""
    sys.modules[COMPILER].on_compile_start(lambda *_: callback())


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


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())
