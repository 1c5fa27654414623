"""What is kept of a model call, so that it can be made again once its result is known."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, is_dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.measurement.traced_call import unwrapped
from bf16cli.dispatch.values import mapped, tensors_in


@cache
def _holds_tensors(kind: type) -> bool:
    if issubclass(kind, torch.nn.Module | Tensor):
        return False
    is_named_so = kind.__name__.endswith(("Cache", "Layer", "Namespace"))
    return is_named_so or is_dataclass(kind) or issubclass(kind, MutableMapping)


def rebuilt(change: Callable[[Any], Any], value: Any) -> Any:
    """As `mapped`, but it also copies the objects that hold tensors, such as a model's cache."""

    def leaf(item: Any) -> Any:
        kind: Any = type(item)
        if not _holds_tensors(kind):
            return change(item)
        twin = copy.copy(item)
        if isinstance(item, MutableMapping):
            # A mapping that keeps its items elsewhere would share them with its copy.
            is_own = isinstance(item, dict) or hasattr(kind, "__copy__")
            for key in list(item) if is_own else ():
                twin[key] = mapped(leaf, item[key])
        elif hasattr(item, "__dict__") and twin is not item:
            vars(twin).update(mapped(leaf, vars(item)))
        return twin

    return mapped(leaf, value)


class RandomStates:
    """PyTorch's default generators, for the CPU and for one device."""

    def __init__(self, device: Any) -> None:
        self._device, self._states = device, [torch.get_rng_state()]
        # Not every kind of device has a generator that can be read.
        with suppress(AttributeError, RuntimeError):
            if device.type not in ("cpu", "meta"):
                self._states.append(torch.get_device_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.get_device_module(self._device).set_rng_state(state, self._device)


@dataclass(eq=False)
class PastCall:
    number: int
    model: torch.nn.Module
    # The function of its class that was called, unless that was PyTorch's own `__call__`.
    method: Any
    # Its positional and its keyword arguments. The tensors are the script's own, and not copies.
    arguments: Any
    device: Any
    autocast: Any
    random_states: RandomStates

    @classmethod
    def now(cls, number: int, model: Any, args: Any, kwargs: Any, method: Any) -> "PastCall":
        """Make it before the call, which may add to a cache among its arguments."""
        first = next(model.parameters(), None)
        first = next(iter(tensors_in((args, kwargs))), None) if first is None else first
        device = torch.device("cpu") if first is None else first.device
        is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_on else None
        try:
            arguments = rebuilt(lambda leaf: leaf, (args, kwargs))
        except Exception:  # An object refuses to be copied, or refers to itself.
            arguments = args, kwargs
        model = unwrapped(model)
        return cls(number, model, method, arguments, device, autocast, RandomStates(device))

    @contextmanager
    def drawing_as_then(self) -> Iterator[None]:
        now = RandomStates(self.device)
        self.random_states.restore()
        try:
            yield
        finally:
            now.restore()

    def again(self, *args: Any, **kwargs: Any) -> Any:
        is_on = self.autocast is not None
        with torch.autocast(self.device.type, self.autocast, is_on, cache_enabled=False):
            if self.method:
                return self.method(self.model, *args, **kwargs)
            return self.model(*args, **kwargs)
