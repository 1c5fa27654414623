"""Reads the casts of weights that autocast keeps, without adding to them.

PyTorch has no function for that. So an op is started under autocast, and stopped when it reaches
the dispatcher. If a cast was kept, the op has it as its argument. If not, a new cast comes first.
"""

from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch.private import Interceptor, without_modes


class _Reached(Exception):
    pass


class _Stopper(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.argument: Tensor | None = None

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.argument = args[0]
        raise _Reached


def is_inside_autocast() -> bool:
    """Whether any autocast block is open, even one that is off. Its cache lives until then."""
    torch.autocast_increment_nesting()
    return bool(torch.autocast_decrement_nesting())


def may_be_cached(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32)


def cached_cast(weight: Tensor) -> Tensor | None:
    """The cast that autocast would use in place of the weight, if it has kept one."""
    stopper = _Stopper()
    try:
        with without_modes(), torch.autocast(weight.device.type), stopper:
            torch.mm(weight, weight)
    except _Reached:
        pass
    cast = stopper.argument
    return None if cast is None or cast.dtype == weight.dtype else cast.detach()
