"""Saves the state of a callable and its arguments, and restores whatever a call changes in it.

A deep copy would not do: hooks and closures go on pointing at the original, and much of what
models hold cannot be copied.
"""

import random
import sys
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import is_, setitem
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16cli.dispatch.hidden_state import (
    BOUND_METHODS,
    function_inside,
    has_hidden_state,
    is_cached_function,
    substitute_for,
)
from bf16cli.dispatch.private import as_base_tensor
from bf16cli.dispatch.source import is_users_file
from bf16cli.dispatch.unpacking import filled_slots
from bf16cli.random_state import random_state_kept

_ATOMS = (str, bytes, int, float, type(None), ModuleType)
# Every module has a dozen of these, so they are dealt with first.
_PLAIN_CONTAINERS = (dict, OrderedDict, list, set)


def _is_standard(kind: type) -> bool:
    return (kind.__module__ or "").partition(".")[0] in sys.stdlib_module_names


def _is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__ or "")
    return not _is_standard(kind) and is_users_file(getattr(home, "__file__", None))


def _is_users_module(item: Any) -> bool:
    file = vars(item).get("__file__") if isinstance(item, ModuleType) else None
    return bool(file) and is_users_file(file)


def _names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names, in its lambdas and comprehensions too."""
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


def _set_on_class(kind: type, name: str, value: Any) -> None:
    """Sets the attribute only if it has changed, since some classes forbid setting any."""
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)


def _dict_base(container: Any) -> Any:
    """The class whose methods read and refill the dict, since a subclass may forbid changes.

    An OrderedDict needs its own, because dict's do not know the order after move_to_end.
    """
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


def _swapped(item: Any, stand_ins: dict[int, Any]) -> Any:
    is_tuple = isinstance(item, tuple) and (type(item) is tuple or hasattr(item, "_make"))
    if not is_tuple:
        return stand_ins.get(id(item), item)
    parts = [_swapped(part, stand_ins) for part in item]
    if all(map(is_, parts, item)):
        return item
    return getattr(item, "_make", tuple)(parts)


class Snapshot:
    """The state that a call can reach: attributes, containers, arrays and random generators, and
    the globals, closures and class attributes of the user's code.

    `state` lists the tensors that the callable holds, and `inputs` those of the arguments. Both get
    stand-ins during a run. `others` lists the tensors that only code reaches, as through a closure.
    They stay in place, and their gradients are among them. The values of tensors are not saved
    here: `Run.protect` copies those that are written to.
    """

    def __init__(self, function: Callable[..., Any], arguments: list[Any]) -> None:
        # A plain function can hold a model only through its code, so every module is saved then.
        self._saves_every_module = not isinstance(function, torch.nn.Module)
        self._seen: dict[int, Any] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._restorers: list[Callable[[], Any]] = []
        self._code: list[FunctionType | type] = []
        # The objects whose state cannot be restored, by id, and the variables that hold them.
        self._hidden: dict[int, Any] = {}
        self._hidden_variables: list[tuple[Callable[[Any], Any], Any]] = []
        # A description of each thing that a run has used and that could not be restored.
        self.unrestorable: list[str] = []
        self.state = self._walk([function], is_owned=True)
        self.inputs = self._walk([arguments], is_owned=True)
        owned = len(self._containers)
        # What the user's own code reaches: a hook's list of activations, a counter of calls.
        self.others: list[Tensor] = []
        while self._code:
            code = self._code.pop()
            reached = self._attributes(code) if isinstance(code, type) else self._variables(code)
            self.others += self._walk(reached, is_owned=False)
        # A backward pass inside the call sets their gradients, or adds to them.
        for leaf in [tensor for tensor in self.others if tensor.requires_grad and tensor.is_leaf]:
            self._restorers.append(partial(setattr, leaf, "grad", leaf.grad))
            self.others += self._walk([leaf.grad], is_owned=False)
        # The containers in which something gets a stand-in.
        self._holders = [
            (container, items)
            for number, (container, items) in enumerate(self._containers)
            if (number < owned and any(isinstance(item, Tensor | tuple) for item in items))
            or (self._hidden and any(map(self._is_or_holds_hidden, items)))
        ]

    def _is_or_holds_hidden(self, item: Any) -> bool:
        if isinstance(item, tuple):
            return any(map(self._is_or_holds_hidden, item))
        return id(item) in self._hidden

    @property
    def modules(self) -> list[torch.nn.Module]:
        return [item for item in self._seen.values() if isinstance(item, torch.nn.Module)]

    @property
    def arrays(self) -> list[Any]:
        return [item for item in self._seen.values() if isinstance(item, np.ndarray)]

    def note_unrestorable(self, what: str) -> None:
        if what not in self.unrestorable:
            self.unrestorable.append(what)

    def _variable(self, assign: Callable[[Any], Any], value: Any) -> Any:
        """Notes how to restore a variable, and returns its value."""
        self._restorers.append(partial(assign, value))
        if has_hidden_state(value):
            self._hidden_variables.append((assign, value))
        return value

    def _variables(self, function: FunctionType) -> list[Any]:
        """Notes how to restore the globals and closure variables that it uses, and returns them.

        Of a library's function, only the caches in its closure are followed.
        """
        is_users, found = is_users_file(function.__code__.co_filename), []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                if is_users or is_cached_function(cell.cell_contents):
                    assign = partial(setattr, cell, "cell_contents")
                    found.append(self._variable(assign, cell.cell_contents))
        if not is_users:
            return [*found, getattr(function, "__wrapped__", None)]
        names, scopes = _names_in(function.__code__), [function.__globals__]
        # The list grows by the user's modules that the function names, as in utils.cache.
        for scope in scopes:
            for name in scope.keys() & names:
                found.append(value := self._variable(partial(setitem, scope, name), scope[name]))
                if _is_users_module(value) and all(vars(value) is not each for each in scopes):
                    scopes.append(vars(value))
        return [*found, function.__defaults__, function.__kwdefaults__, vars(function)]

    def _attributes(self, kind: type) -> list[Any]:
        """Notes how to restore the attributes of a class, and returns them.

        Of a library's nn.Module class, only the caches are followed.
        """
        is_users, found = _is_users_class(kind), list[Any](kind.__bases__)
        if not is_users and (kind is torch.nn.Module or not issubclass(kind, torch.nn.Module)):
            return []
        for name, value in vars(kind).items():
            is_pythons = name.startswith("__") and not isinstance(value, FunctionType)
            if (is_users and not is_pythons) or is_cached_function(value):
                found.append(self._variable(partial(_set_on_class, kind, name), value))
            elif isinstance(value, FunctionType) and value.__closure__:
                found.append(value)
        return found

    def _contents(self, container: Any) -> list[Any]:
        items = _items(container)
        self._containers.append((container, items))
        return items

    def _parts(self, item: Any, is_owned: bool) -> list[Any]:
        """Notes how to restore the item, and returns what it refers to."""
        if type(item) in _PLAIN_CONTAINERS:
            return self._contents(item)
        if isinstance(item, FunctionType | type):
            self._code.append(item)
            return []
        if has_hidden_state(item):
            self._hidden[id(item)] = item
        if (function := function_inside(item)) is not item:
            return [function]
        if type(item) in BOUND_METHODS:
            return [getattr(item, "__func__", None), item.__self__]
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
        # Queues, loggers and the like are shared with other threads, and are left alone.
        if _is_standard(type(item)) and not isinstance(item, SimpleNamespace | torch.nn.Module):
            return parts
        is_saved_module = self._saves_every_module and isinstance(item, torch.nn.Module)
        if is_owned or is_saved_module or _is_users_class(type(item)):
            parts += [type(item), getattr(item, "__dict__", None)]
            for name, value in filled_slots(item).items():
                parts.append(self._variable(partial(object.__setattr__, item, name), value))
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
        """Replaces each tensor by a stand-in that has the value listed under the tensor's id.

        On leaving, it restores all of the saved state.
        """
        stand_ins = {id(t): stand_in(t, values[id(t)]) for t in (*self.state, *self.inputs)}
        devices = {t.device for t in stand_ins.values() if t.device.type != "cpu"}
        substitutes = {
            key: substitute_for(
                item, lambda name: self.note_unrestorable(f"an object of type {name}")
            )
            for key, item in self._hidden.items()
        }
        kind = next((device.type for device in devices), "cuda")
        numpy_state = np.random.get_state()
        try:
            with random_state_kept(), torch.random.fork_rng(list(devices), device_type=kind):
                swaps = stand_ins | substitutes
                for container, items in self._holders:
                    _refill(container, [_swapped(item, swaps) for item in items])
                for assign, value in self._hidden_variables:
                    assign(substitutes[id(value)])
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
    result = as_base_tensor(value)
    if type(tensor) is torch.nn.Parameter:
        result = torch.nn.Parameter(result, requires_grad=False)
    elif type(tensor) is not Tensor:
        result = result.as_subclass(type(tensor))
    if not isinstance(tensor, torch.nn.Parameter):
        result.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    vars(result).update(vars(tensor))
    return result
