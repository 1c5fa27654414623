"""Finds the values in whatever a call returns, and names each by its path."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from numbers import Number
from types import (
    AsyncGeneratorType,
    CoroutineType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bf16cli.dispatch.private import as_base_tensor
from bf16cli.dispatch.values import as_real, is_float8, is_plain, widened

# These compute their values only when they are asked to.
_LAZY = (Iterator, AsyncGeneratorType, CoroutineType, FunctionType)
_LEAVES = (Tensor, Number, str, bytes, np.ndarray, np.generic, *_LAZY)
_WITHOUT_RESULTS = (type(None), type, ModuleType, torch.nn.Module)
_SEQUENCES = (tuple, list, deque, set, frozenset)


def filled_slots(item: Any) -> dict[str, Any]:
    """The attributes that an object holds outside its `__dict__`."""
    return {
        name: getattr(item, name)
        for kind in type(item).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType) and hasattr(item, name)
    }


def _is_record(value: Any) -> bool:
    return is_dataclass(value) or isinstance(value, Mapping | tuple | SimpleNamespace)


def is_cache(value: Any) -> bool:
    """Whether it is state for the next call, such as transformers' cache of keys and values."""
    has_the_name = any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)
    return has_the_name and not _is_record(value)


def _holds_only_numbers(value: Any) -> bool:
    return type(value) is list and all(
        type(item) in (float, int, bool) or _holds_only_numbers(item) for item in value
    )


def _is_array(value: Any) -> bool:
    """An image, a data frame or a list of numbers is one output."""
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return True
    try:
        return _holds_only_numbers(value) and np.size(value) > 0
    except ValueError:  # Its rows have different lengths.
        return False


def _parts(value: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, _SEQUENCES) and not hasattr(value, "_asdict"):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{name or 'output'}[{number}]", seen)
        return
    is_record = _is_record(value)
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif not isinstance(value, Mapping):
        # Loggers, threads and the like lead to all the rest of the process.
        if not is_record and type(value).__module__.partition(".")[0] in sys.stdlib_module_names:
            return
        value = {**getattr(value, "__dict__", {}), **filled_slots(value)}
    for key, item in value.items():
        # The strings and functions of any other object are labels and methods, not results.
        if is_record or not isinstance(item, str | FunctionType):
            yield from _leaves(item, f"{name}.{key}" if name else str(key), seen)


def _leaves(value: Any, name: str, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """`seen` has the objects that were opened, by id, since they may refer to each other."""
    if isinstance(value, _WITHOUT_RESULTS) or id(value) in seen:
        return
    if isinstance(value, _LEAVES) or _is_array(value):
        yield name or "output", value
        return
    seen[id(value)] = value
    if name and is_cache(value):
        yield name, value
    else:
        yield from _parts(value, name, seen)


def leaves_by_path(value: Any, name: str = "") -> dict[str, Any]:
    """The tensors, arrays, numbers and strings in a tree, those of a model's cache too."""
    seen: dict[int, Any] = {}
    leaves = list(_leaves(value, name, seen))
    for path, leaf in leaves:  # The list grows.
        leaves += _parts(leaf, path, seen) if is_cache(leaf) else ()
    return {path: leaf for path, leaf in leaves if not is_cache(leaf)}


def tensors_within(value: Any, name: str) -> list[tuple[str, Tensor]]:
    """As `tensors_by_path`, with those of a cache too."""
    return [pair for pair in leaves_by_path(value, name).items() if isinstance(pair[1], Tensor)]


def tensors_by_path(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    return ((path, leaf) for path, leaf in _leaves(value, name, {}) if isinstance(leaf, Tensor))


def _has_floats(tensor: Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _real_values(tensor: Tensor) -> Tensor:
    values = as_base_tensor(tensor)
    return as_real(values.float() if is_float8(values) else values)


def float_tensors(value: Any) -> list[Tensor]:
    """The floating-point tensors that a module returned."""
    tensors = (tensor for _, tensor in tensors_by_path(value, ""))
    return [_real_values(t) for t in tensors if _has_floats(t) and is_plain(t) and t.numel()]


@dataclass
class NamedOutputs:
    """What one call returned, each under its name."""

    floats: dict[str, Tensor] = field(default_factory=dict)
    # Integers, booleans and strings, which are either equal or not.
    discrete: dict[str, Any] = field(default_factory=dict)
    # The names of outputs whose values cannot be read, such as generators.
    unreadable: list[str] = field(default_factory=list)
    # A tensor of a cache is among `floats` only if it has a NaN or inf.
    caches: list[str] = field(default_factory=list)
    # The names in `floats` of single Python floats.
    python_floats: list[str] = field(default_factory=list)

    def add(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            self._add_tensor(name, leaf)
        elif isinstance(leaf, _LAZY):
            self.unreadable.append(name)
        elif is_cache(leaf):
            self.caches.append(name)
            self._add_cache(name, leaf, {id(leaf): leaf})
        else:
            self._add_array(name, np.asarray(leaf).copy())
            if type(leaf) is float:
                self.python_floats.append(name)

    def _add_cache(self, name: str, cache: Any, seen: dict[int, Any]) -> None:
        for path, part in _parts(cache, name, seen):
            if is_cache(part):
                self._add_cache(path, part, seen)
            elif not all(values.isfinite().all() for values in float_tensors(part)):
                self.add(path, part)

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        if not is_plain(tensor) or tensor.is_quantized:
            self.unreadable.append(name)
        elif not _has_floats(tensor):
            self.discrete[name] = np.array(as_base_tensor(tensor).cpu().numpy())
        elif tensor.numel():
            self.floats[name] = _real_values(tensor)

    def _add_array(self, name: str, array: Any) -> None:
        if array.dtype.kind in "fc":
            wide = array.astype(complex if array.dtype.kind == "c" else float, order="C")
            self._add_tensor(name, torch.from_numpy(wide))
        elif array.dtype.kind in "biuSU":
            self.discrete[name] = array
        else:
            self.unreadable.append(name)

    def copy_floats(self) -> None:
        """Copies them, narrow ones to f32. They may share memory that is about to be restored."""
        self.floats = {name: t.to(widened(t.dtype), copy=True) for name, t in self.floats.items()}


def unpacked(value: Any, opens_caches: bool = True) -> NamedOutputs:
    returned = NamedOutputs()
    for name, leaf in _leaves(value, "", {}):
        if opens_caches or not is_cache(leaf):
            returned.add(name, leaf)
    return returned
