"""Runs a call as it is or with some layers cast, and shares out the difference among those."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bf16cli.commands.trace.measurement.traced_call import TracedCall
from bf16cli.commands.trace.quantising.casts import Casts, cast_input
from bf16cli.commands.trace.quantising.layers import Layer, channel_axis
from bf16cli.commands.trace.quantising.views import (
    UncastAlias,
    WeightMemory,
    storage_of,
    view_after,
)
from bf16cli.dispatch.op_call import traits
from bf16cli.dispatch.private import unintercepted
from bf16cli.dispatch.runs import NarrowRun
from bf16cli.dispatch.snapshot import Snapshot
from bf16cli.dispatch.unpacking import NamedOutputs, tensors_by_path, unpacked
from bf16cli.dispatch.values import as_real, is_plain, tensors_in, widened
from bf16cli.formats.scaled import AnyFormat

# So many values stay in the processor's cache.
_PART = 1 << 17
# Takes a layer's name, its input, and the axis over which it sums. Gives the input to use.
InputChange = Callable[[str, Tensor, int], Tensor]
# Takes the outputs of a run. Gives the name of one, and the error's gradient there if it has one.
Judge = Callable[[NamedOutputs], tuple[str, Tensor | None]]


class _ReadingRun(NarrowRun):
    """Calls `on_read` for each weight that an op reads."""

    def __init__(self, memory: WeightMemory) -> None:
        super().__init__(follows_modules=False)
        self._memory = memory

    def on_read(self, weight: Tensor, layer: Layer) -> None:
        raise NotImplementedError

    def _note_reads(self, arguments: Any) -> None:
        tensors = list(tensors_in(arguments))
        # An expert that gets no tokens may still be called.
        if all(tensor.numel() for tensor in tensors):
            for weight, layer in chain.from_iterable(map(self._memory.under, tensors)):
                self.on_read(weight, layer)

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # This is all that shows of a weight that goes to NumPy.
        if traits(op).name == "detach":
            self._note_reads(args)
        return super().view(op, args, kwargs)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # zeros_like and new_zeros, for example, take only a shape, a type and a device.
        if not (name := traits(op).name).endswith("_like") and not name.startswith("new_"):
            self._note_reads((args, kwargs))
        return super().compute(op, args, kwargs)


class CountingRun(_ReadingRun):
    """The run as it is. It adds up the ops' results, which a backward pass may have to keep."""

    def __init__(self, memory: WeightMemory) -> None:
        super().__init__(memory)
        self.ops = self.result_bytes = 0
        self.used: set[Layer] = set()

    def on_read(self, weight: Tensor, layer: Layer) -> None:
        self.used.add(layer)

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        returned = super().compute(op, args, kwargs)
        if traits(op).name != "unsafe_view":
            self.ops += 1
            self.result_bytes += sum(t.nbytes for t in tensors_in(returned) if is_plain(t))
        return returned


class _CastRun(_ReadingRun):
    """Casts the layers' inputs with `change`, and sees to it that their wide weights go unread."""

    def __init__(
        self, layers: Sequence[Layer], change: InputChange | None, meant: set[int]
    ) -> None:
        """`meant` has the storages that may be read: a weight that stays wide may share one."""
        super().__init__(WeightMemory(layers))
        self._layers, self._change, self._meant = layers, change, meant

    def on_read(self, weight: Tensor, layer: Layer) -> None:
        if storage_of(weight) not in self._meant:
            raise UncastAlias(layer, "a global, a closure or a tensor made from an array")

    def start(self, function: Any) -> None:
        for layer in self._layers if self._change else ():
            for module in {id(module): module for module in layer.modules.values()}.values():
                module.register_forward_pre_hook(partial(self._enter, layer.name), with_kwargs=True)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        def changed(value: Any) -> Any:
            is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel()
            if not is_float or not self._change:
                return value
            with unintercepted():
                return self._change(name, value, channel_axis(module))

        count = 3 if isinstance(module, nn.MultiheadAttention) else 1
        inputs = {
            k: changed(kwargs[k]) for k in ("input", "x", "query", "key", "value") if k in kwargs
        }
        return (*map(changed, args[:count]), *args[count:]), kwargs | inputs


class _WithGradients(TorchFunctionMode):  # type: ignore[misc]
    """Records each op for a backward pass, even where the model itself turns that off."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **(kwargs or {}))


def _weights_and_casts(
    layers: Sequence[Layer], casts: Casts
) -> Iterator[tuple[str, Tensor, Tensor]]:
    for layer in layers:
        for weight, cast in zip(layer.weights, casts[layer.name].values, strict=True):
            yield layer.name, weight, cast


def _cast_view(view: Tensor, layers: Sequence[Layer], casts: Casts) -> Tensor:
    return view_after(view, (each[1:] for each in _weights_and_casts(layers, casts)))


def _along_view(view: Tensor, layer: Layer, casts: Casts, gradient: Tensor) -> float:
    return _along(*torch.atleast_1d(_cast_view(view, [layer], casts), view, gradient))


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _along(cast: Tensor, weight: Tensor, gradient: Tensor) -> float:
    """The gradient's dot product with the cast's error. In parts, whose memory is used again."""
    rows = max(_PART * len(weight) // weight.numel(), 1) if weight.is_cpu else len(weight)
    parts = zip(*(tensor.detach().split(rows) for tensor in (cast, weight, gradient)), strict=True)
    return float(
        sum(torch.dot(widened(g).flatten(), widened(c - w).flatten()) for c, w, g in parts)
    )


class Shares:
    """A layer's share is the error of each of its casts times the gradient there."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._names, self._leaves = [layer.name for layer in layers], list[Tensor]()
        # Empty until the backward pass.
        self.of_layers: dict[str, float] = {}
        # The layers whose inputs were cast.
        self.called: set[str] = set()

    def follow(self, leaf: Tensor, of_layers: Mapping[str, Callable[[Tensor], float]]) -> Tensor:
        """Its gradient becomes a number at once, so that they never fill the memory together."""

        def add(leaf: Tensor) -> None:
            for layer, reduced in of_layers.items():
                term = reduced(leaf.grad)
                self.of_layers[layer] += term if math.isfinite(term) else 0
            leaf.grad = None

        self._leaves.append(leaf.requires_grad_())
        leaf.register_post_accumulate_grad_hook(add)
        return leaf

    def go_back_from(self, output: Tensor, gradient: Tensor) -> None:
        self.of_layers = dict.fromkeys(self._names, 0.0)
        # f16 could not hold the gradient as it is.
        size = max(abs(float(end)) for end in gradient.aminmax()) or 1.0
        seed = gradient.div_(size).to(output.dtype)
        # Given a gradient, `backward` would spend a second on loading SymPy.
        torch.dot(output.flatten(), seed.flatten()).backward(inputs=self._leaves)
        self.of_layers = {name: size * total for name, total in self.of_layers.items()}
        # Their hooks refer to this object, and would keep the cast weights alive.
        self._leaves.clear()


class QuantisedCall(TracedCall):
    """`activations` is the format of the cast layers' inputs, if they are cast too."""

    activations: AnyFormat | None = None
    # The tensors that show the weights of some layers, and so change with them.
    views: Sequence[tuple[Tensor, list[Layer]]] = ()
    # Wraps the model's call, inside a run.
    _around: Callable[[Callable[[], Any]], Any] | None = None

    def _invoke(self, args: Any, kwargs: Any) -> Any:
        call = partial(super()._invoke, args, kwargs)
        return self._around(call) if self._around else call()

    def memory_of(self, layers: Sequence[Layer]) -> WeightMemory:
        """Where a run finds their weights. It has copies of inference tensors."""
        weights = ((weight, layer) for layer in layers for weight in layer.weights)
        views = ((view, layer) for view, shown in self.views for layer in shown)
        pairs = ((self.narrow[id(tensor)], tensor, x) for tensor, x in (*weights, *views))
        copies = ((v, x) for v, tensor, x in pairs if storage_of(v) != storage_of(tensor))
        return WeightMemory(layers, copies)

    def _run_with(self, layers: Sequence[Layer], casts: Casts, change: InputChange) -> NamedOutputs:
        values = {id(weight): cast for _, weight, cast in _weights_and_casts(layers, casts)}
        for view, shown in self.views:
            values[id(view)] = _cast_view(view, [x for x in shown if x in layers], casts)
        own = {key: self.narrow[key] for key in values}
        self.narrow.update(values)
        try:
            meant = {storage_of(value) for value in self.narrow.values() if is_plain(value)}
            return self.run(_CastRun(layers, change if self.activations else None, meant))
        finally:
            self.narrow.update(own)

    def _follow_views(self, shares: Shares, casts: Casts) -> None:
        """Call this inside a run, where the model holds stand-ins."""
        if not self.views:
            return
        held = filter(is_plain, Snapshot(self.model, []).state)
        stand_ins = {_place(tensor): tensor for tensor in held if tensor.is_floating_point()}
        for view, shown in self.views:
            if (stand_in := stand_ins.get(_place(self.narrow[id(view)]))) is not None:
                terms = {x.name: partial(_along_view, view, x, casts) for x in shown}
                shares.follow(stand_in, terms)

    def _cast_input(self, layer: str, values: Tensor, axis: int) -> Tensor:
        assert self.activations
        return cast_input(values, axis, self.activations)

    def run_cast(self, layers: Sequence[Layer], casts: Casts) -> NamedOutputs:
        return self._run_with(layers, casts, self._cast_input)

    def run_for_shares(self, layers: Sequence[Layer], casts: Casts, judge: Judge) -> Shares:
        """As `run_cast`, and then a backward pass. It raises an error if the model has none."""
        shares = Shares(layers)

        def change(layer: str, values: Tensor, axis: int) -> Tensor:
            shares.called.add(layer)
            with torch.inference_mode(False), torch.enable_grad():
                cast, given = self._cast_input(layer, values, axis), values.detach()
                # Both terms are zeros. One passes the gradient on, and one finds the share.
                more = shares.follow(torch.zeros((), device=values.device), {layer: float})
                return cast + (values - given) + more * (cast - given)

        def with_backward_pass(call: Callable[[], Any]) -> None:
            stand_ins = dict(self.model.named_parameters(remove_duplicate=False))
            for layer, weight, cast in _weights_and_casts(layers, casts):
                shares.follow(
                    stand_ins[self.name_of(weight)], {layer: partial(_along, cast, weight)}
                )
            self._follow_views(shares, casts)
            with torch.enable_grad(), _WithGradients():
                returned = call()
            with (
                unintercepted(),
                torch.enable_grad(),
                torch.autocast(self.device.type, enabled=False),
            ):
                (outputs := unpacked(returned)).copy_floats()
                name, gradient = judge(outputs)
                if gradient is not None:
                    shares.go_back_from(
                        as_real(dict(tensors_by_path(returned, ""))[name]), gradient
                    )

        # These are not replaced during a run, so a write would leave them in its graph.
        plain = [tensor for tensor in self.snapshot.others if not tensor.requires_grad]
        self._around = with_backward_pass
        try:
            self._run_with(layers, casts, change)
        finally:
            self._around = None
            for tensor in plain:
                if tensor.requires_grad:
                    tensor.detach_()
        return shares
