"""What a shadow run tells its listener."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from bf16cli.dispatch.op_call import OpCall
from bf16cli.dispatch.repeatable_call import TensorLabel
from bf16cli.dispatch.runs import OpLocation
from bf16cli.dispatch.shadow_store import Shadow, ShadowedStorage, StorageView
from bf16cli.dispatch.unseen_kernels import GapInput
from bf16cli.dispatch.values import is_plain, widened


class ResultView(NamedTuple):
    view: StorageView
    # Whether the op gave the storage a new shadow, or wrote into the one that it had.
    is_new: bool


@dataclass(eq=False)
class ShadowedOp:
    """One op that has run and been repeated. Complex tensors appear as pairs of reals."""

    call: OpCall
    location: OpLocation
    wide_dtype: Any
    # Its tensor arguments and their shadows, as they were before it wrote to any.
    inputs: list[Tensor]
    input_shadows: list[Shadow | None]
    # The tensors that it wrote to, and then the others that it returned.
    results: list[Tensor]
    # The storages of the module's weights and buffers.
    stored: Container[Any]
    # What it gives on the shadows of its inputs, with one tensor for each result.
    wide_results: list[Tensor] = field(default_factory=list)
    # By a result's number, where its shadow is kept. Integer results have none, so that the
    # shadows follow the real run's decisions.
    result_views: dict[int, ResultView] = field(default_factory=dict)
    # Whether it could not be repeated. A listener may set this, to discard the results' shadows.
    is_gap: bool = False
    _widened: dict[int, Tensor] = field(default_factory=dict)

    def widened_input(self, number: int) -> Tensor:
        """The real argument, converted to the wide format."""
        if number not in self._widened:
            self._widened[number] = widened(self.inputs[number], self.wide_dtype)
        return self._widened[number]

    def wide_input(self, number: int) -> Tensor:
        """The argument that a wide run would have: its shadow, if it has one."""
        shadow = self.input_shadows[number]
        return shadow.values if shadow else self.widened_input(number)

    def is_stored(self, number: int) -> bool:
        """Whether the argument is a weight or a buffer, or a view of one."""
        tensor = self.inputs[number]
        return is_plain(tensor) and tensor.untyped_storage() in self.stored


class ShadowListener:
    """Override the methods that you need. The ops that they run themselves are not shadowed."""

    def on_op(self, op: ShadowedOp) -> None:
        """An op has run. Views are left out, and so are ops that touch only exact, wide tensors."""

    def on_gap(self, location: OpLocation, inputs: Sequence[GapInput]) -> None:
        """Something has run that no op stands for, such as a Triton kernel or flex_attention."""

    def on_read(self, storages: Sequence[Any]) -> None:
        """An op that is no view is about to read these storages, whether or not it is shadowed."""

    def on_cast(
        self, labels: Sequence[TensorLabel], narrow: Tensor, wide: Tensor, storage: ShadowedStorage
    ) -> None:
        """A weight, a buffer or an input was cast, and its wide value has become its shadow."""

    def on_module_return(self, module: str, outputs: list[Tensor], shadows: list[Tensor]) -> None:
        """The callable is a module, and it or one of its submodules has returned."""

    def on_finish(self, shadows: Mapping[str, Shadow | None]) -> None:
        """The callable has returned. These are the shadows of its outputs, by name."""
