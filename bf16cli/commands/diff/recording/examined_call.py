"""A model call that can be run again, whose inputs have names and whose modules are known."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module

from bf16cli.dispatch.repeatable_call import RepeatableCall
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.snapshot import Snapshot
from bf16cli.dispatch.unpacking import NamedOutputs, tensors_by_path, unpacked
from bf16cli.dispatch.values import is_plain


class _Function(Module):  # type: ignore[misc]
    """Makes a module of a function, so that the modules which it reaches have their own names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        reached = Snapshot(function, []).modules
        inner = {id(part) for module in reached for part in module.children()}
        roots = [module for module in reached if id(module) not in inner]
        self.function, self.roots = function, roots
        for number, root in enumerate(roots):
            self.add_module(f"{type(root).__name__}{number or ''}", root)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.roots[0] if len(self.roots) == 1 else super()
        return owner.named_modules(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(function: Callable[..., Any]) -> Module:
    return function if isinstance(function, Module) else _Function(function)


def _name_of(function: Any) -> str:
    if isinstance(function, _Function) and len(function.roots) == 1:
        return type(function.roots[0]).__name__
    while isinstance(function, _Function | partial):
        function = function.func if isinstance(function, partial) else function.function
    return str(getattr(function, "__name__", type(function).__name__))


def held_tensors(model: Module, *held: Any) -> list[Tensor]:
    """All that a call can leave a tensor in, in an order that depends only on the structure."""
    snapshot = Snapshot(model, list(held))
    return list(filter(is_plain, [*snapshot.state, *snapshot.inputs, *snapshot.others]))


def _ignore(args: Any, kwargs: Any, output: Any) -> None:
    pass


class ExaminedCall(RepeatableCall):
    """`method` is the function of the model's class to call, if the model itself is not called."""

    def __init__(
        self, model: Module, args: Sequence[Any], kwargs: Mapping[str, Any], method: Any = None
    ) -> None:
        super().__init__(model, args, kwargs)
        self.model, self._method = model, method
        # What a run happens within, and what is told of its arguments and its output.
        self.context: AbstractContextManager[Any] = nullcontext()
        self.on_return: Callable[[Any, Any, Any], None] = _ignore
        # Whether a run has written to a weight, a buffer or an input.
        self.writes_state = False

    def _invoke(self, args: Any, kwargs: Any) -> Any:
        function = partial(self._method, self.model) if self._method else self.model
        with self.context:
            output = function(*args, **kwargs)
        self.on_return(args, kwargs, output)
        return output

    def run_as_it_is(self) -> NamedOutputs:
        """Compiled code runs compiled, unless the call writes to tensors that must be restored."""
        self.context, self.on_return = nullcontext(), _ignore
        if self.writes_state:
            return self.run(NarrowRun(follows_modules=False))
        with self.snapshot.using(self.narrow):
            outputs = unpacked(self._invoke(*self._arguments))
            outputs.copy_floats()
            return outputs


def call_name(model: Module, method: Any) -> str:
    is_named = method and method.__name__ != "__call__"
    return f"{_name_of(model)}.{method.__name__}" if is_named else _name_of(model)


def called_function(model: Module, method: Any) -> Callable[..., Any]:
    """What gets the arguments."""
    function: Callable[..., Any] = model.function if isinstance(model, _Function) else model.forward
    return partial(method, model) if method else function


def named_inputs(
    model: Module, args: Sequence[Any], kwargs: Mapping[str, Any], method: Any
) -> list[tuple[str, Tensor]]:
    """The tensors among the arguments, each under the name of its parameter."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(called_function(model, method)).parameters
        names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = {names[n] if n < len(names) else f"input {n}": arg for n, arg in enumerate(args)}
    found = (tensors_by_path(value, name) for name, value in {**named, **kwargs}.items())
    return [(name, t) for part in found for name, t in part if is_plain(t) and t.numel()]
