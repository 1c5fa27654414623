"""Makes some modules of a narrow model work in f32, as a remedy says."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.record import Remedy
from bf16cli.dispatch.values import NARROW, mapped, widened
from bf16cli.errors import InputError
from bf16cli.formats.elements import BF16, F16
from bf16cli.report.json import plain


def _narrowed(dtype: Any, value: Any) -> Any:
    if isinstance(value, dict):  # A model library's own kind of mapping.
        for key in list(value):
            value[key] = mapped(partial(_narrowed, dtype), value[key])
    is_wide = isinstance(value, Tensor) and value.dtype == torch.float32
    return value.to(dtype) if is_wide else value


class _InF32:
    """A module's two hooks. As a class, they can be copied and pickled with the model."""

    def __init__(self, device: str | None, dtype: Any) -> None:
        self._device, self._dtype = device, dtype
        self._autocast: list[tuple[str, bool]] = []

    def enter(self, module: Any, args: Any, kwargs: Any) -> Any:
        tensors = (*module.parameters(), *filter(torch.is_tensor, (*args, *kwargs.values())))
        device = self._device or next((tensor.device.type for tensor in tensors), "cpu")
        self._autocast.append((device, torch.is_autocast_enabled(device)))
        torch.set_autocast_enabled(device, False)
        return mapped(lambda v: widened(v) if isinstance(v, Tensor) else v, (args, kwargs))

    def leave(self, module: Any, args: Any, output: Any) -> Any:
        if self._autocast:
            torch.set_autocast_enabled(*self._autocast.pop())
        return mapped(partial(_narrowed, self._dtype), output) if self._dtype else output


def compute_in_f32(module: torch.nn.Module, device: str | None, cast_back: Any) -> None:
    """Widens its inputs and turns autocast off inside. Its results are cast to any `cast_back`."""
    hooks = _InF32(device, cast_back)
    module.register_forward_pre_hook(hooks.enter, with_kwargs=True, prepend=True)
    module.register_forward_hook(hooks.leave, always_call=True)


def _narrow_dtype(given: Any) -> Any:
    for dtype, fmt in zip(NARROW, (BF16, F16), strict=True):
        if given in (dtype, fmt.name, str(dtype).removeprefix("torch.")):
            return dtype
    raise InputError(f'dtype needs "bf16" or "f16", not {given!r}.')


def _modules_of(remedy: Any) -> tuple[list[str], list[str]]:
    """Those to keep, and those of them whose results stay f32."""
    fields = plain(remedy) if isinstance(remedy, Remedy) else remedy
    if not isinstance(fields, Mapping) or not isinstance(fields.get("keep_f32"), list):
        given = "None: that trace found no remedy" if remedy is None else type(remedy).__name__
        raise InputError(f"remedy needs the remedy of a trace or its JSON, not {given}.")
    if kind := fields.get("kind"):
        raise InputError(f"This remedy ({kind}) is a change to the script, and keeps no module.")
    return fields["keep_f32"], fields.get("f32_results", [])


def cast_but_for(model: Any, remedy: Any, dtype: Any) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"keep_f32 needs a torch.nn.Module, not {type(model).__name__}.")
    (names, f32_results), dtype = _modules_of(remedy), _narrow_dtype(dtype)
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        if not name or name not in modules:
            raise InputError(f"The remedy keeps {name!r}, and the model has no such submodule.")
        if any(weight.dtype in NARROW for weight in modules[name].parameters()):
            raise InputError(
                f"{name} is narrow already, and its lost digits cannot be brought back. Give"
                " keep_f32 the model in f32."
            )
    narrow = copy.deepcopy(model).to(dtype)
    # One memo, so that the kept modules share what they shared.
    memo: dict[int, Any] = {}
    for name in names:
        is_new = id(modules[name]) not in memo
        kept = copy.deepcopy(modules[name], memo)
        if is_new:
            compute_in_f32(kept, None, None if name in f32_results else dtype)
        narrow.set_submodule(name, kept)
    return narrow
