"""Lends out a model and its arguments, and puts back whatever a call changes in them.

A deep copy would not do: hooks and closures go on pointing at the original, and much of what
models hold cannot be copied.
"""

import random
import sys
import sysconfig
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from operator import is_, setitem
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16cli.chance import random_state_kept
from bf16cli.tracing.private import as_base_tensor

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_ATOMS = (str, bytes, int, float, type(None), type, ModuleType)
# Every module has a dozen of these, so they are dealt with first.
_PLAIN_CONTAINERS = (dict, OrderedDict, list, set)
# The attributes of a class through which its instances may share state.
_OF_CLASSES = (FunctionType, list, dict)


@cache
def _is_users(file: str | None) -> bool:
    return not file or not (file.startswith(_INSTALLED) or "site-packages" in file)


def _dict_base(container: Any) -> Any:
    """A subclass may forbid changes. And only OrderedDict knows the order after move_to_end."""
    return OrderedDict if isinstance(container, OrderedDict) else dict


def _items(container: Any) -> list[Any]:
    """A dict's keys and values alternate."""
    if isinstance(container, dict):
        return [part for pair in _dict_base(container).items(container) for part in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    if isinstance(container, dict):
        base = _dict_base(container)
        base.clear(container)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _swapped(item: Any, stand_ins: dict[int, Tensor]) -> Any:
    is_tuple = isinstance(item, tuple) and (type(item) is tuple or hasattr(item, "_make"))
    if not is_tuple:
        return stand_ins.get(id(item), item)
    parts = [_swapped(part, stand_ins) for part in item]
    if all(map(is_, parts, item)):
        return item
    return getattr(item, "_make", tuple)(parts)


class Loan:
    """Its tensors are `state`, the model's, `inputs`, the arguments', and `others`."""

    def __init__(self, model: torch.nn.Module, arguments: list[Any]) -> None:
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._restorers: list[Callable[[], Any]] = []
        self._functions: list[FunctionType] = []
        self.state = self._walk([model], is_owned=True)
        self.inputs = self._walk([arguments], is_owned=True)
        self._tensor_holders = [
            (container, items)
            for container, items in self._containers
            if any(isinstance(item, Tensor | tuple) for item in items)
        ]
        # What the user's own functions reach: a hook's list of activations, a counter of calls.
        self.others: list[Tensor] = []
        while self._functions:
            self.others += self._walk(self._variables(self._functions.pop()), is_owned=False)

    def _variables(self, function: FunctionType) -> list[Any]:
        """Notes how to restore the globals and closure variables that it uses, and returns them."""
        if not _is_users(function.__code__.co_filename):
            return [getattr(function, "__wrapped__", None)]
        scope, found = function.__globals__, [function.__defaults__]
        for name in scope.keys() & function.__code__.co_names:
            self._restorers.append(partial(scope.__setitem__, name, scope[name]))
            found.append(scope[name])
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                self._restorers.append(partial(setattr, cell, "cell_contents", cell.cell_contents))
                found.append(cell.cell_contents)
        return found

    def _contents(self, container: Any) -> list[Any]:
        items = _items(container)
        self._containers.append((container, items))
        return items

    def _parts(self, item: Any, is_owned: bool) -> list[Any]:
        """Notes how to restore the item, and returns what it refers to."""
        if type(item) in _PLAIN_CONTAINERS:
            return self._contents(item)
        if isinstance(item, FunctionType):
            self._functions.append(item)
            return []
        if isinstance(item, MethodType):
            return [item.__func__, item.__self__]
        if isinstance(item, partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, torch.Generator):
            self._restorers.append(partial(item.set_state, item.get_state()))
        elif type(item) is random.Random:
            self._restorers.append(partial(item.setstate, item.getstate()))
        elif isinstance(item, np.random.Generator):
            bits = item.bit_generator
            self._restorers.append(partial(setattr, bits, "state", bits.state))
        elif isinstance(item, np.random.RandomState):
            self._restorers.append(partial(item.set_state, item.get_state(legacy=False)))
        elif type(item) is np.ndarray and item.flags.writeable:
            self._restorers.append(partial(np.copyto, item, item.copy()))
        elif isinstance(item, bytearray | array):
            self._restorers.append(partial(setitem, item, slice(None), item[:]))
        parts = list(item) if isinstance(item, tuple) else []
        if isinstance(item, dict | list | set | deque):
            parts += self._contents(item)
        home = type(item).__module__ or ""
        # Queues, loggers and the like are shared with other threads, and are left alone.
        is_standard = home.partition(".")[0] in sys.stdlib_module_names
        if is_standard and not isinstance(item, SimpleNamespace | torch.nn.Module):
            return parts
        is_users = _is_users(getattr(sys.modules.get(home), "__file__", None))
        if is_users:
            parts += [part for part in vars(type(item)).values() if type(part) in _OF_CLASSES]
        if is_users or is_owned:
            parts.append(getattr(item, "__dict__", None))
        return parts

    def _walk(self, pending: list[Any], is_owned: bool) -> list[Tensor]:
        """Notes how to restore all that these reach, and returns the tensors among it."""
        tensors = []
        while pending:
            item = pending.pop()
            if isinstance(item, _ATOMS) or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if not isinstance(item, Tensor):
                pending += reversed(self._parts(item, is_owned))
            elif not item.is_meta:
                tensors.append(item)
        return tensors

    @contextmanager
    def using(self, values: dict[int, Tensor]) -> Iterator[None]:
        """Meanwhile each tensor has a stand-in, with the value that is listed under its id."""
        stand_ins = {id(t): stand_in(t, values[id(t)]) for t in (*self.state, *self.inputs)}
        devices = {t.device for t in stand_ins.values() if t.device.type != "cpu"}
        kind = next((device.type for device in devices), "cuda")
        numpy_state = np.random.get_state()
        try:
            with random_state_kept(), torch.random.fork_rng(list(devices), device_type=kind):
                for container, items in self._tensor_holders:
                    _refill(container, [_swapped(item, stand_ins) for item in items])
                yield
        finally:
            for container, items in self._containers:
                if items or len(container):
                    _refill(container, items)
            for restore in self._restorers:
                restore()
            np.random.set_state(numpy_state)


def stand_in(tensor: Tensor, value: Tensor) -> Tensor:
    """A tensor of the same kind over the value's memory, which autograd does not link to either."""
    twin = as_base_tensor(value)
    if type(tensor) is torch.nn.Parameter:
        twin = torch.nn.Parameter(twin, requires_grad=False)
    elif type(tensor) is not Tensor:
        twin = twin.as_subclass(type(tensor))
    if not isinstance(tensor, torch.nn.Parameter):
        twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    vars(twin).update(vars(tensor))
    return twin
