"""Runs any callable as it is, and repeats each op in a wide format on its arguments' shadows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bf16cli.dispatch import thresholds
from bf16cli.dispatch.listener import ResultView, ShadowedOp, ShadowListener
from bf16cli.dispatch.op_call import OpCall, results_of, traits, written_tensors
from bf16cli.dispatch.repeatable_call import RepeatableCall, TensorLabel
from bf16cli.dispatch.runs import NarrowRun, OpLocation
from bf16cli.dispatch.shadow_store import Shadow, ShadowStore
from bf16cli.dispatch.switches import default_dtype, shadowing_switches
from bf16cli.dispatch.unpacking import NamedOutputs
from bf16cli.dispatch.unseen_kernels import GapInput, UnseenKernels
from bf16cli.dispatch.values import (
    NARROW,
    WIDENED_DTYPES,
    as_real,
    distance,
    is_float8,
    is_plain,
    tensors_in,
    widened,
)

# The name of the op that stands for a cast made with bit operations.
BIT_CAST = "bit-cast"
# The second argument of these only says on which side of a kink, such as ReLU's, each value lies.
# The shadow takes the real run's side. Either is right for a value that is within a rounding of it.
_ONE_SIDED_GRADIENTS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward")


class ShadowedOutputs(NamedTuple):
    outputs: NamedOutputs
    # The shadow of each of `outputs.floats`, under the same name.
    shadows: dict[str, Tensor]
    # The ops that could not be repeated. The shadows after one start again from real values.
    gaps: list[OpLocation]


def run_with_shadows(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: Any = torch.float32,
    listener: ShadowListener | None = None,
) -> ShadowedOutputs:
    """Calls `function(*args, **kwargs)` once, and gives its outputs with their shadows.

    `dtype` is the format of the shadows: `torch.float32` or `torch.float64`. A backward pass
    inside the function is shadowed too. The arguments, the random state and whatever else
    `Snapshot` covers are restored afterwards, even after an error. A random op draws in `dtype`
    and is rounded, so its numbers may differ from those of a plain call.
    """
    call = RepeatableCall(function, args, kwargs or {})
    with shadowing_switches(call.device.type):
        run = ShadowRun(call, listener or ShadowListener(), dtype)
        outputs = call.run(run)
        shadows = {
            name: shadow.values.clone()
            if (shadow := run.output_shadows[name])
            else widened(values, dtype)
            for name, values in outputs.floats.items()
        }
    return ShadowedOutputs(outputs, shadows, run.gaps)


def _is_overflow_guard(call: OpCall, args: tuple[Any, ...]) -> bool:
    """Whether it is a clamp to the range of f16, which the code would skip in a wide format."""
    if not call.name.startswith("clamp") or args[0].dtype != torch.float16:
        return False
    bounds = [torch.as_tensor(bound) for bound in args[1:] if bound is not None]
    return all(bound.abs().min() >= thresholds.NEAR_F16_MAX for bound in bounds)


def _unchanged(values: Tensor, *_: Any, **__: Any) -> Tensor:
    return values.clone()


class ShadowRun(NarrowRun):
    """The mode for one run of `call`. If that has wide values, they are the first shadows.

    Without a `call` it shadows whatever ops it is given. `shadows` may come from an earlier run.
    """

    def __init__(
        self,
        call: RepeatableCall | None,
        listener: ShadowListener,
        wide_dtype: Any = torch.float32,
        shadows: ShadowStore | None = None,
    ) -> None:
        super().__init__(wide_dtype)
        self._call, self._listener = call, listener
        self._shadows = shadows or ShadowStore(wide_dtype)
        self._unseen = UnseenKernels()
        self._narrower = WIDENED_DTYPES[wide_dtype]
        # The labels of each weight and buffer, by its storage.
        self._stored: dict[Any, list[TensorLabel]] = {}
        # The floats that were last viewed as integers, and their shadow.
        self._viewed_as_bits: tuple[Tensor, Shadow | None] | None = None
        self.output_shadows: dict[str, Shadow | None] = {}
        self.gaps: list[OpLocation] = []

    def start(self, function: Any) -> None:
        super().start(function)
        if (call := self._call) is None:
            return
        for key, labels in call.labels().items():
            if (narrow := call.narrow.get(key)) is None or not is_plain(narrow):
                continue
            if all(label.kind != "input" for label in labels):
                self._stored[narrow.untyped_storage()] = labels
            if narrow.dtype in NARROW and key in call.wide and key not in call.without_original:
                self._shadow_cast(labels, narrow, call.wide[key])

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits(op).makes_no_values:
            returned = op(*args, **kwargs)
            if "empty" in traits(op).name:
                self._unseen.note_empty(returned, self.locate(traits(op).name))
            return returned
        call, written = OpCall(op, args, kwargs, self.wide_dtype), written_tensors(op, args, kwargs)
        inputs = [as_real(tensor.detach()) for tensor in tensors_in((args, kwargs))]
        if not (call.name.endswith("_like") or call.name.startswith("new_")):
            self._note_unseen(inputs, written)
        shadows = [self._shadows.find(tensor) for tensor in inputs]
        storages = [tensor.untyped_storage() if is_plain(tensor) else None for tensor in inputs]
        self._listener.on_read([storage for storage in storages if storage is not None])
        # The op is repeated on its arguments as they were before it wrote to them.
        changing = [tensor.untyped_storage() for tensor in written if is_plain(tensor)]
        inputs = [t.clone() if s in changing else t for t, s in zip(inputs, storages, strict=True)]

        returned = self.run_op(op, args, kwargs)

        results = [tensor.detach() for tensor in results_of(returned, written)]
        is_alias = not written and all(
            is_plain(tensor) and tensor.untyped_storage() in storages for tensor in results
        )
        may_differ = any(shadows) or any(t.dtype in self._narrower for t in (*inputs, *results))
        if is_alias or not may_differ:
            return returned
        labels = self._stored.get(storages[0]) if call.name == "to_copy" else None
        is_cast = labels and results[0].dtype in NARROW and inputs[0].is_floating_point()
        if labels and is_cast and not shadows[0]:
            # Autocast casts a weight each time that it is used.
            self._shadow_cast(labels, results[0], inputs[0])
            return returned
        if _is_overflow_guard(call, args):
            call.function = _unchanged
        if call.name in _ONE_SIDED_GRADIENTS:
            shadows[1] = None
        self._shadow_op(call, inputs, shadows, results)
        return returned

    def run_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the real op, as opposed to its wide repeat."""
        return super().compute(op, args, kwargs)

    def run_functions(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.name() != "cond":
            found = ((self._shadows.find(t), t.detach()) for t in tensors_in((args, kwargs)))
            self._note_gap(self.locate(op.name()), [GapInput(s, t) for s, t in found if s])
        return super().run_functions(op, args, kwargs)

    def _note_unseen(self, read: Sequence[Tensor], written: Sequence[Tensor] = ()) -> None:
        for result, location, inputs in self._unseen.among(read, written):
            self._shadows.forget(result)
            self._note_gap(location, inputs)

    def _note_gap(self, location: OpLocation, inputs: list[GapInput]) -> None:
        self.gaps.append(location)
        self._listener.on_gap(location, inputs)

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A view needs no work, unless floats are viewed as integers and then as floats again."""
        viewed = op(*args, **kwargs)
        if op is not torch.ops.aten.view.dtype or viewed.dtype == args[0].dtype:
            return viewed
        if args[0].is_floating_point():
            shadow = self._shadows.find(args[0])
            copy = shadow and shadow._replace(values=shadow.values.clone())
            self._viewed_as_bits = args[0].detach().clone(), copy
        elif self._viewed_as_bits and viewed.is_floating_point():
            source, shadow = self._viewed_as_bits
            if (
                viewed.shape == source.shape
                and distance(viewed.float(), source.float()) < thresholds.MAX_BIT_CAST_ERROR
            ):
                call = OpCall(torch.ops.aten.clone.default, (source,), {}, self.wide_dtype)
                call.name = BIT_CAST
                self._shadow_op(call, [source], [shadow], [viewed])
        return viewed

    def module_returned(self, module: str, outputs: list[Tensor]) -> None:
        shadows = [shadow.values if (shadow := self._shadows.find(t)) else t for t in outputs]
        self._listener.on_module_return(module, outputs, shadows)

    def finish(self, outputs: Mapping[str, Tensor]) -> None:
        self._note_unseen(list(outputs.values()))
        self.output_shadows = {name: self._shadows.find(tensor) for name, tensor in outputs.items()}
        self._listener.on_finish(self.output_shadows)

    def _shadow_cast(self, labels: list[TensorLabel], narrow: Tensor, wide: Tensor) -> None:
        if not is_float8(wide):
            storage = self._shadows.create(narrow, wide.real).storage
            storage.is_read_only = True
            self._listener.on_cast(labels, narrow, wide, storage)

    def _shadow_op(
        self,
        call: OpCall,
        inputs: list[Tensor],
        shadows: list[Shadow | None],
        results: list[Tensor],
    ) -> None:
        location = self.locate(call.name)
        op = ShadowedOp(call, location, self.wide_dtype, inputs, shadows, results, self._stored)
        try:
            op.wide_results = self._repeat_wide(op)
            writes = self._place_results(op)
        except Exception:  # Any op may be met, and each refuses with an error of its own.
            op.is_gap, writes = True, []
        self._listener.on_op(op)
        if op.is_gap:
            self.gaps.append(location)
            for tensor in results:
                self._shadows.forget(tensor)
        else:
            for target, values in writes:
                target.copy_(values)
            for tensor in (results[number] for number in op.result_views):
                if shadow := self._shadows.find(tensor):
                    self._unseen.note_result(tensor, shadow, location)

    def _repeat_wide(self, op: ShadowedOp) -> list[Tensor]:
        values = [op.wide_input(number) for number in range(len(op.inputs))]
        if self.wide_dtype == torch.float32 or op.call.traits.is_draw:
            return op.call.repeat(values, like=op.results)
        # An op such as linspace, or a division of integers, computes in the default dtype.
        with default_dtype(self.wide_dtype):
            return op.call.repeat(values, like=op.results)

    def _place_results(self, op: ShadowedOp) -> list[tuple[Tensor, Tensor]]:
        """Fills `op.result_views`, and returns the writes to existing shadows that are still due.

        Those must wait, so that the listener sees the inputs' shadows as they were before the op.
        """
        writes = []
        for number, (tensor, wide) in enumerate(zip(op.results, op.wide_results, strict=True)):
            has_floats = tensor.is_floating_point() and is_plain(tensor) and tensor.numel()
            if not has_floats or tensor.shape != wide.shape:
                continue
            if existing := self._shadows.find_writable(tensor):
                op.result_views[number] = ResultView(existing.view, is_new=False)
                writes.append((existing.values, wide))
            else:
                op.result_views[number] = ResultView(self._shadows.create(tensor, wide), True)
        return writes
