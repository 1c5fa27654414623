"""The dispatch modes under which a call runs as it is, or in a wide format. Each serves one run."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from bf16cli.dispatch.autocasting import AutocastDetector
from bf16cli.dispatch.op_call import draw_wide, for_wide_input, traits, written_tensors
from bf16cli.dispatch.private import (
    Interceptor,
    is_higher_order,
    newest_node_number,
    running_node_number,
    unintercepted,
)
from bf16cli.dispatch.source import current_line
from bf16cli.dispatch.unpacking import float_tensors
from bf16cli.dispatch.values import all_widened, is_plain, tensors_in
from bf16cli.errors import InputError


class OpLocation(NamedTuple):
    op: str
    # The name of the innermost running module. It is empty in the callable's own code.
    module: str
    file: str | None
    line: int | None


def _float_storages(value: Any) -> set[Any]:
    floats = (t for t in tensors_in(value) if t.is_floating_point() or t.is_complex())
    return {tensor.untyped_storage() for tensor in floats if is_plain(tensor)}


class Run(Interceptor):
    """What all modes share: they know the running module, and can undo writes to tensors."""

    supports_higher_order_operators = True

    def __init__(self, wide_dtype: Any = torch.float32, follows_modules: bool = True) -> None:
        super().__init__()
        self.wide_dtype, self._follows_modules = wide_dtype, follows_modules
        self._protected: set[Any] = set()
        self._backups: list[tuple[Any, Any]] = []
        # The names of the modules that are running, the innermost last.
        self._running = [""]
        # The storages that a wide run made and that outlived it, and whether this run read any.
        self.leftovers: Collection[Any] = ()
        self.has_read_leftovers = False
        # Where each autograd node was made, by its number. See `follow_backward`.
        self._node_locations: dict[int, OpLocation] | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """flex_attention compiles itself even where the compiler is turned off."""
        return True

    def follow_backward(self) -> None:
        """From now on, a backward op of PyTorch's own is located at its forward op."""
        self._node_locations = {}

    def start(self, function: Any) -> None:
        """Called before the function. Restoring the snapshot removes any hooks added here."""
        if self._follows_modules and isinstance(function, torch.nn.Module):
            for name, module in function.named_modules():
                self._follow(name, module)

    def module_returned(self, module: str, outputs: list[Tensor]) -> None:
        """Called with the floating-point outputs of each module, if the callable is a module."""

    def finish(self, outputs: Mapping[str, Tensor]) -> None:
        """Called with the function's floating-point outputs, before any state is restored."""

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op that returns a view."""
        return op(*args, **kwargs)

    def run_functions(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op that takes functions. Only the branch of a cond can be followed."""
        if op.name() != "cond":
            return op(*args, **kwargs)
        condition, if_true, if_false, operands = args
        branch = if_true if condition else if_false
        with self:
            return branch(*operands)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs any other op."""
        raise NotImplementedError

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_higher_order(op):
            return self.run_functions(op, args, kwargs)
        if "c10d" in op.namespace:
            # The other ranks would take an extra message for the next one of the real run.
            raise InputError("This call talks to other ranks, so it cannot be run again.")
        self.note_reads((args, kwargs))
        nodes = self._node_locations
        if nodes is not None and newest_node_number() not in nodes:
            nodes[newest_node_number()] = self.locate(traits(op).name)
        if op.is_view:
            return self.view(op, args, kwargs)
        for tensor in filter(is_plain, written_tensors(op, args, kwargs)):
            self.back_up(tensor)
        return self.compute(op, args, kwargs)

    def back_up(self, tensor: Tensor) -> None:
        """Call this before a write to the tensor."""
        if (storage := tensor.untyped_storage()) in self._protected:
            self._protected.remove(storage)
            self._backups.append((storage, storage.clone()))

    def locate(self, op_name: str) -> OpLocation:
        """The module and the source line that the run has reached."""
        nodes = self._node_locations
        file, line = current_line(stops_at_backward=nodes is not None)
        # Gradient checkpointing runs forward code again inside the backward pass.
        if nodes and not torch.is_grad_enabled() and (number := running_node_number()) in nodes:
            forward = nodes[number]
            if file is None:
                file, line = forward.file, forward.line
            return OpLocation(op_name, forward.module, file, line)
        return OpLocation(op_name, self._running[-1], file, line)

    def protect(self, tensors: Iterable[Tensor]) -> None:
        """Each of these is copied before the first write to it, for `undo_writes`."""
        self._protected.update(tensor.untyped_storage() for tensor in tensors if is_plain(tensor))

    @property
    def has_written_protected(self) -> bool:
        return bool(self._backups)

    def has_written_to(self, tensor: Tensor) -> bool:
        """Only for one that is protected."""
        storage = tensor.untyped_storage() if is_plain(tensor) else None
        return any(storage is written for written, _ in self._backups)

    def undo_writes(self) -> None:
        for storage, backup in self._backups:
            storage[: backup.nbytes()].copy_(backup)

    def note_reads(self, value: Any) -> None:
        if self.leftovers and any(each in self.leftovers for each in _float_storages(value)):
            self.has_read_leftovers = True

    def _follow(self, name: str, module: torch.nn.Module) -> None:
        def enter(*_: Any) -> None:
            self._running.append(name)

        def leave(module: Any, args: Any, output: Any) -> None:
            with unintercepted():
                self.module_returned(self._running.pop(), float_tensors(output))

        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(enter, prepend=True)
            module.register_forward_hook(leave, always_call=True)


class NarrowRun(Run):
    """Runs every op as it is, except that random numbers are the wide run's, rounded."""

    # Whether it has drawn any, so that its results may differ from those of a plain run.
    has_drawn = False

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits(op).is_draw:
            self.has_drawn = True
            return draw_wide(op, args, kwargs, self.wide_dtype)
        return op(*args, **kwargs)


class WideRun(Run):
    """Runs every op in the wide format, even where the code asks for a narrower one."""

    def __init__(
        self, device: str, wide_dtype: Any = torch.float32, follows_modules: bool = True
    ) -> None:
        super().__init__(wide_dtype, follows_modules)
        self.autocast = AutocastDetector(device)
        # The storages of the floating-point tensors that it made, for as long as they live.
        self.created: WeakSet[Any] = WeakSet()

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = super().intercept(op, args, kwargs)
        if is_higher_order(op):
            return returned
        # torch.tensor() shows its new tensor only as the argument of lift_fresh.
        if traits(op).name == "lift_fresh":
            self.created.update(_float_storages(returned))
        elif not op.is_view:
            self.created.update(_float_storages(returned) - _float_storages((args, kwargs)))
        return returned

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not written_tensors(op, args, kwargs):
            args, kwargs = all_widened((for_wide_input(op, args), kwargs), self.wide_dtype)
        return op(*args, **kwargs)
