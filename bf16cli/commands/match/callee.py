"""A kernel or a reference: its name, the names of its inputs, and the tensors that it holds."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.match.copies import Copies
from bf16cli.dispatch.repeatable_call import stored_tensors
from bf16cli.dispatch.unpacking import leaves_by_path, tensors_within
from bf16cli.errors import InputError

_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class _Owner(torch.nn.Module):  # type: ignore[misc]
    """Lets `functional_call` replace a module's tensors while any of its methods is called."""

    def __init__(self, module: torch.nn.Module, method: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self._method = module, partial(method)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


class Callee:
    """A callable, with the tensors that it holds as a module or through `functools.partial`."""

    def __init__(self, function: Callable[..., Any], role: str) -> None:
        if not callable(function):
            raise InputError(
                f"The {role} must be a function or a module, not {type(function).__name__}. To"
                " judge two tensors, use `compare`."
            )
        self._args: tuple[Any, ...] = ()
        self._keywords: dict[str, Any] = {}
        while type(function) is partial:
            self._args, self._keywords = (
                function.args + self._args,
                function.keywords | self._keywords,
            )
            function = function.func
        self.function, owner = function, getattr(function, "__self__", function)
        self._module = owner if isinstance(owner, torch.nn.Module) else None
        self._stored = {} if self._module is None else _tensors_of(self._module)
        self._names = _parameter_names(function)
        self.name: str = getattr(owner, "__name__", type(owner).__name__).strip("<>")

    def input_names(self, count: int) -> list[str]:
        names = self._names[len(self._args) :]
        return [names[n] if n < len(names) else f"input {n}" for n in range(count)]

    def held(self) -> Iterator[tuple[str, Tensor]]:
        names = [*self._names, *(f"argument {n}" for n in range(len(self._args)))]
        for name, value in (*zip(names, self._args, strict=False), *self._keywords.items()):
            yield from tensors_within(value, name)
        # torch.compile wraps a module, and so lengthens its names.
        yield from ((name.replace("_orig_mod.", ""), t) for name, t in self._stored.items())

    def attributes(self) -> dict[str, Any]:
        """The values in a module's own attributes, by name."""
        return {} if self._module is None else leaves_by_path(_attributes_of(self._module))

    def bound(self, inputs: Sequence[Any], copies: Copies) -> Callable[[], Any]:
        """The call on these inputs, and on copies of the tensors that it holds."""
        args, keywords = (*copies.of(self._args), *inputs), copies.of(self._keywords)
        if not self._stored:
            return partial(self.function, *args, **keywords)
        assert self._module is not None
        owner = _Owner(self._module, self.function)
        state = {f"module.{name}": copies.of_tensor(t) for name, t in self._stored.items()}

        def call() -> Any:
            returned = torch.func.functional_call(owner, state, args, keywords, tie_weights=False)
            # A module may have put a new tensor in a buffer's place.
            for name, tensor in self._stored.items():
                if state[f"module.{name}"] is not None:
                    copies.tensors[id(tensor)] = state[f"module.{name}"]
            return returned

        return call


def _attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """Those of it and of its submodules, other than what every module has."""
    return {
        f"{prefix}.{name}".lstrip("."): value
        for prefix, part in module.named_modules()
        for name, value in vars(part).items()
        if name not in _OF_EVERY_MODULE
    }


def _tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """Its weights and buffers, and the tensors that are plain attributes."""
    plain = {name: t for name, t in _attributes_of(module).items() if isinstance(t, Tensor)}
    return stored_tensors(module) | plain


def _parameter_names(function: Callable[..., Any]) -> list[str]:
    try:
        is_module = isinstance(function, torch.nn.Module)
        parameters = inspect.signature(function.forward if is_module else function).parameters  # type: ignore[attr-defined]
    except (TypeError, ValueError):
        return []
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [name for name, parameter in parameters.items() if parameter.kind in positional]
