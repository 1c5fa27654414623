"""The modes under which a borrowed model runs."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from traceback import walk_stack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from bf16cli.commands.trace.autocasting import AutocastWatch
from bf16cli.commands.trace.calls import draw_in_f32, traits, written_tensors
from bf16cli.commands.trace.private import Interceptor, unintercepted
from bf16cli.commands.trace.source import source_line
from bf16cli.commands.trace.tape import Site
from bf16cli.commands.trace.unpacking import float_tensors
from bf16cli.commands.trace.values import NARROW, is_plain, mapped, sample, tensors_in, widened


def _float_storages(value: Any) -> set[Any]:
    floats = (t for t in tensors_in(value) if t.is_floating_point() or t.is_complex())
    return {tensor.untyped_storage() for tensor in floats if is_plain(tensor)}


class Run(Interceptor):
    """Runs the model as it is, and can take back its writes to the tensors that it was lent."""

    def __init__(self, follows_modules: bool = True) -> None:
        super().__init__()
        self._follows_modules = follows_modules
        self._lent: set[Any] = set()
        self._backups: list[tuple[Any, Any]] = []
        # The names of the modules that are running, the innermost last.
        self.modules = [""]
        self.on_module: Callable[[], None] = lambda: None
        # The storages that the f32 run made and that outlived it, and whether this run read any.
        self.leftovers: Collection[Any] = ()
        self.reads_leftovers = False

    def prepare(self, model: torch.nn.Module) -> None:
        """Sees the model before the call. The hooks that it adds go when the loan ends."""
        for name, module in model.named_modules() if self._follows_modules else ():
            self._follow(name, module)

    def _follow(self, name: str, module: torch.nn.Module) -> None:
        def enter(*_: Any) -> None:
            self.modules.append(name)

        def leave(module: Any, args: Any, output: Any) -> None:
            with unintercepted():
                self.returned(self.modules.pop(), float_tensors(output))
                self.on_module()

        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(enter, prepend=True)
            module.register_forward_hook(leave, always_call=True)

    def site(self, op: str) -> Site:
        """The place that the model has reached."""
        return Site(op, self.modules[-1], *source_line(walk_stack(sys._getframe())))

    def returned(self, module: str, outputs: list[Tensor]) -> None:
        """A module has finished."""

    def finished(self, outputs: dict[str, Tensor]) -> None:
        """The model has finished, and nothing is put back yet."""

    def guard(self, tensors: Iterable[Tensor]) -> None:
        """Each of these is copied before the first write to it."""
        self._lent.update(tensor.untyped_storage() for tensor in tensors if is_plain(tensor))

    def undo_writes(self) -> None:
        for storage, backup in self._backups:
            storage[: backup.nbytes()].copy_(backup)

    def note_reads(self, value: Any) -> None:
        if self.leftovers and any(each in self.leftovers for each in _float_storages(value)):
            self.reads_leftovers = True

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.note_reads((args, kwargs))
        if op.is_view:
            return self.view(op, args, kwargs)
        for tensor in filter(is_plain, written_tensors(op, args, kwargs)):
            if (storage := tensor.untyped_storage()) in self._lent:
                self._lent.remove(storage)
                self._backups.append((storage, storage.clone()))
        return self.compute(op, args, kwargs)

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits(op).is_draw:
            return draw_in_f32(op, args, kwargs)
        return op(*args, **kwargs)


class ReferenceRun(Run):
    """The real f32 run. Where the model's code asks for a narrow format, it gets f32."""

    def __init__(self, device: str, follows_modules: bool) -> None:
        super().__init__(follows_modules)
        self.autocast = AutocastWatch(device)
        self.result_bytes = self.op_count = self.module_calls = 0
        # Where the code names a narrow format, and gets f32.
        self.own_casts: list[Site] = []
        # A sample of each module's first output, call by call.
        self.samples: dict[str, list[Tensor | None]] = defaultdict(list)
        # The storages of the floating-point tensors that it made, for as long as they live.
        self.made: WeakSet[Any] = WeakSet()

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = super().intercept(op, args, kwargs)
        # torch.tensor() shows its new tensor only as the argument of lift_fresh.
        if traits(op).name == "lift_fresh":
            self.made.update(_float_storages(returned))
        elif not op.is_view:
            self.made.update(_float_storages(returned) - _float_storages((args, kwargs)))
        return returned

    def returned(self, module: str, outputs: list[Tensor]) -> None:
        self.module_calls += 1
        self.samples[module].append(sample(outputs[0]) if outputs else None)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not written_tensors(op, args, kwargs):
            if kwargs.get("dtype") in NARROW and not self.autocast.is_on:
                self.own_casts.append(self.site(traits(op).name))
            args, kwargs = mapped(widened, args), mapped(widened, kwargs)
        returned = op(*args, **kwargs)
        if traits(op).name != "unsafe_view":
            self.op_count += 1
            self.result_bytes += sum(t.nbytes for t in tensors_in(returned) if is_plain(t))
        return returned
