"""The settings of PyTorch that are changed while a call is examined, and then restored."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, backends

from bf16cli.dispatch.private import has_saved_tensor_hooks

# Some switches belong to the whole process, as the random state does. Two threads at once would
# each restore what the other had set.
_ONE_AT_A_TIME = threading.RLock()
# The thread that holds that lock, once for each time that it has taken it.
_examining: list[int] = []


def is_examining() -> bool:
    """Whether this thread is inside `shadowing_switches`, so that its ops are not the user's."""
    return bool(_examining) and threading.get_ident() in _examining


@contextmanager
def _unfused_attention() -> Iterator[None]:
    """The fast path of nn.Transformer is one op for a whole layer, and has no derivative."""
    was_enabled = backends.mha.get_fastpath_enabled()
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.mha.set_fastpath_enabled(was_enabled)


@contextmanager
def _true_f32() -> Iterator[None]:
    """TF32 rounds its arguments as f16 does, so a reference that used it would hide that error."""
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    kernels = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    with ExitStack() as undo:
        for kernel in kernels:
            undo.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        # PyTorch has two older switches too, and refuses to read one that contradicts the newer
        # ones. A model may read them, so they are turned off as well if they can be read now.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            was_allowed, cudnn.allow_tf32 = cudnn.allow_tf32, False
            undo.callback(setattr, cudnn, "allow_tf32", was_allowed)
        for kernel in kernels:
            kernel.fp32_precision = "ieee"
        yield


@contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def shadowing_switches(device: str) -> Iterator[None]:
    """Turns off autocast, gradients and TF32 for our own arithmetic.

    A `RepeatableCall` has noted the caller's autocast and gradient modes, and turns them on again
    while the callable runs.
    """
    with (
        _ONE_AT_A_TIME,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device, enabled=False),
        _unfused_attention(),
        _true_f32(),
        ExitStack() as hooks,
    ):
        _examining.append(threading.get_ident())
        hooks.callback(_examining.pop)
        if has_saved_tensor_hooks():
            # Gradient checkpointing around the call must not count the tensors of our runs.
            hooks.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        yield
