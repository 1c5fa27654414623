"""The exact run of some code, which also lists its ops and the line that each came from."""

from typing import Any

import torch
from torch import Tensor

from bf16cli.dispatch import op_kinds
from bf16cli.dispatch.op_call import traits
from bf16cli.dispatch.private import argument_names, newest_node_number, running_node_number
from bf16cli.dispatch.shadow_only_run import ShadowOnlyRun, WideOp, has_floats
from bf16cli.dispatch.source import current_line
from bf16cli.dispatch.unseen_kernels import ExitDetector
from bf16cli.dispatch.values import as_real, is_float8, mapped, tensors_in
from bf16cli.fast_dataclass import fast_dataclass


class RandomDrawError(Exception):
    """The code draws random numbers, so no two runs of it can be compared."""


class LeavesPyTorchError(Exception):
    """The code reads floating-point values outside PyTorch, where they have no shadows."""


@fast_dataclass
class TensorShape:
    """Stands for a tensor in the record of an op."""

    shape: tuple[int, ...]
    is_float: bool


@fast_dataclass
class OpRecord:
    op: Any
    name: str
    # With a TensorShape for each tensor.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Those of its floating-point results.
    result_shapes: list[tuple[int, ...]]
    is_exact: bool
    is_backward: bool
    # A backward op of PyTorch's own has the line of its forward op.
    file: str | None
    line: int | None


@fast_dataclass
class Choice:
    """What an op such as topk chose from along the last axis, and its indexes. Both are rows."""

    values: Tensor
    indexes: Tensor


class StayInPyTorch(ExitDetector):
    """Raises LeavesPyTorchError where that happens."""

    def __init__(self) -> None:
        super().__init__(_refuse_floats)


def _refuse_floats(tensor: Tensor, method: str) -> None:
    if has_floats(tensor):
        raise LeavesPyTorchError(method)


def _described(value: Any) -> Any:
    return (
        TensorShape(tuple(value.shape), has_floats(value)) if isinstance(value, Tensor) else value
    )


def _choices_of(step: WideOp, returned: Any) -> list[Choice]:
    arguments = dict(zip(argument_names(step.op), step.args, strict=False)) | step.kwargs
    values = step.args[0]
    axis = arguments.get("dim", -1 if step.name in ("topk", "sort") or values.ndim == 1 else None)
    if axis not in (-1, values.ndim - 1) or not values.numel() or not values.ndim:
        return []
    if not isinstance(returned, tuple) and step.name not in ("argmax", "argmin"):
        return []
    rows = values.detach().reshape(-1, values.shape[-1]).to("cpu", copy=True)
    return [Choice(rows, tensors_in(returned)[-1].reshape(len(rows), -1).to("cpu", copy=True))]


class SurveyedRun(ShadowOnlyRun):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[OpRecord] = []
        # Whether a small change of some value can change a result by much, as a flip of topk does.
        self.has_jumps = False
        self.choices: list[Choice] = []
        # The largest magnitude in the result of a matmul.
        self.largest_product = 0.0
        self._line_of_node: dict[int, tuple[str | None, int | None]] = {}

    def view(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._line()  # A view has a backward op too, which needs its line.
        self.has_jumps |= op is torch.ops.aten.view.dtype
        return op(*args, **kwargs)

    def _line(self) -> tuple[str | None, int | None]:
        line = current_line()
        if (node := running_node_number()) is None:
            self._line_of_node.setdefault(newest_node_number(), line)
        elif not line[0]:
            return self._line_of_node.get(node, line)
        return line

    def compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # rrelu is listed as random, but draws nothing outside training.
        if traits(op).is_draw and traits(op).name != "rrelu_with_noise":
            raise RandomDrawError(traits(op).name)
        return super().compute(op, args, kwargs)

    def apply(self, step: WideOp) -> Any:
        returned = step.run()
        is_discrete = any(not has_floats(t) or is_float8(t) for t in tensors_in(returned))
        is_to_fp8 = step.dtype.is_floating_point and step.dtype.itemsize == 1 and bool(step.written)
        if step.operands and not self.has_jumps:
            jumps = op_kinds.jumps(step) or op_kinds.is_steep(step)
            self.has_jumps = is_discrete or is_to_fp8 or jumps
        if step.name in op_kinds.PICKING and not step.kwargs.get("stable"):
            self.choices += _choices_of(step, returned)
        if step.name in op_kinds.MATMULS and step.operands and as_real(returned).numel():
            ends = torch.aminmax(as_real(returned))
            self.largest_product = max(self.largest_product, -float(ends.min), float(ends.max))
        self.ops.append(
            OpRecord(
                step.op,
                step.name,
                mapped(_described, step.args),
                mapped(_described, step.kwargs),
                [tuple(result.shape) for result in step.float_results(returned)],
                op_kinds.is_exact(step),
                running_node_number() is not None,
                *self._line(),
            )
        )
        return returned
