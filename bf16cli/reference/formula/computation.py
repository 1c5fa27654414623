"""The computation of an op that the catalogue defines by a formula, or of a user's own formula."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from bf16cli.errors import ShapeError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array
from bf16cli.formats.elements import F32, IntegerFormat
from bf16cli.ops.call import Call
from bf16cli.ops.op import Compute, Role
from bf16cli.reference.accumulator_formats import ACCUMULATOR_IDS, accumulators_with
from bf16cli.reference.computation import CastChoices, Computation, KnownBehaviour
from bf16cli.reference.formula.bound_call import BoundCall, axis_of, bind_tensors
from bf16cli.reference.formula.loop import Evaluation, Plan
from bf16cli.reference.method import Replay
from bf16cli.report.ids import Id
from bf16cli.stats.positions import drawn
from bf16cli.tensors.order import Order
from bf16cli.tensors.pairing import describe, fits, is_array
from bf16cli.tensors.tensor import Span, Tensor
from bf16cli.tensors.views import broadcast
from bf16cli.text import shape_text

if TYPE_CHECKING:
    from bf16cli.reference.emulation import Emulation
    from bf16cli.reference.formula.reference import FormulaReference

# About how many results each variant is tried on.
_SAMPLE_SIZE = 2048
# Every subset of up to this many wide inputs is tried. With more, only all and none are.
_MOST_INPUTS_IN_SUBSETS = 4


@fast_dataclass(kw_only=True, eq=False)
class FormulaComputation(Computation):
    call: Call
    # `for_output` sets these two: the inputs that the format cannot hold, and, if every input is a
    # single number, the shape of the output, which then repeats the one result.
    wide_inputs: tuple[str, ...] = ()
    repeated_to: tuple[int, ...] | None = None

    @property
    def parameters(self) -> Mapping[str, float]:
        return self.call.parameters

    @property
    def order(self) -> Order:
        return self.bound_call.loop.order

    @cached_property
    def bound_call(self) -> BoundCall:
        tensors = dict(self.inputs)
        if self.repeated_to is not None:
            first, scalar = next(iter(tensors.items()))
            tensors[first] = broadcast(replace(scalar, shape=()), self.repeated_to)
        return bind_tensors(self.call, tensors, self.method)

    @property
    def block_axes(self) -> Mapping[str, int]:
        return {i.name: -1 for i in self.call.inputs if i.role is Role.DATA and i.is_cast}

    def shapes_of_empty_result(self) -> list[tuple[int, ...]]:
        shapes = [tensor.shape for tensor in self.inputs.values()]
        if not shapes or (self.call.variant.reduction and self.call.reduction):
            return []
        if not self.op.gives_one_per_row:
            return shapes
        first, axis = shapes[0], axis_of(self.op, self.method.axis, shapes[0])
        if axis is None:
            return []
        # A reduced axis may be kept, with a length of 1.
        return [first[:axis] + kept + first[axis + 1 :] for kept in ((), (1,))]

    @cached_property
    def reference(self) -> "FormulaReference":
        # `op` needs no error bound, and `check` no emulation, so each is loaded on demand.
        from bf16cli.reference.formula.reference import FormulaReference

        return FormulaReference(self.bound_call)

    def emulation(self, probes: Mapping[str, Evaluation], has_alternatives: bool) -> "Emulation":
        from bf16cli.reference.formula.emulation import FormulaEmulation

        return FormulaEmulation(self.bound_call, probes, has_alternatives)

    def sample_positions(self) -> Array:
        """Whole runs of neighbours, since a result of a reduction needs its whole row."""
        length, count = self.reference.sampling.run_length, self.order.count
        wanted = min(-(-_SAMPLE_SIZE // length), self.reference.sampling.max_runs)
        runs = drawn(wanted, -(-count // length))
        positions: Array = (runs[:, None] * length + np.arange(length)).ravel()
        inside: Array = positions[positions < count]
        return inside

    def exact_at(self, positions: Array) -> Array:
        loop, exact = self.bound_call.loop, self.bound_call.exact
        if self.method.rounding.is_random:
            # A stochastic draw belongs to a batch, so a sample cannot repeat it.
            exact = exact.under(rounding=self.method.rounding.for_inputs())
        return loop.plan([exact], is_sampled=True).on(loop.gather(positions))[0]

    @cached_property
    def _result_plan(self) -> Plan:
        return self.bound_call.loop.plan([self.bound_call.result])

    def _result_tasks(self) -> list[Span]:
        return self.bound_call.loop.tasks()

    def _result_batches(self, task: Span) -> Iterator[tuple[int, Array]]:
        return ((batch.start, batch.outputs[0]) for batch in self._result_plan.batches(task))

    @property
    def _arrays(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs.values() if tensor.count > 1]

    @property
    def _tells_scalars_apart(self) -> bool:
        """Whether a single number may be treated as frameworks treat a literal."""
        return bool(self._arrays) and self.fmt is not F32 and self.method.compute is Compute.IDEAL

    def for_output(self, got: Tensor, wants_equal_shapes: bool) -> Self:
        """A loss is reduced if the user names its reduction, or if the output is one number."""
        call, are_scalars = self.call, not self._arrays
        is_named = call.variant.reduction is not None
        is_reduced = bool(call.reduction) and (got.count == 1 or is_named) and not are_scalars
        castable = {} if isinstance(self.fmt, IntegerFormat) else self.castable_inputs
        scalars = {
            name: float(tensor.values(0, 1)[0])
            for name, tensor in castable.items()
            if tensor.count == 1 and self._tells_scalars_apart
        }
        reduction = call.reduction if is_reduced else None
        adapted = replace(
            self,
            call=replace(call, ends_reduced=is_reduced, reduction=reduction, scalars=scalars),
            wide_inputs=tuple(name for name, t in castable.items() if not t.is_exact_in(self.fmt)),
            repeated_to=got.shape if are_scalars and self.inputs and not self.op.reduces else None,
        )
        if not adapted._gives_shape_of(got, wants_equal_shapes and not are_scalars):
            advice = "An output is never broadcast."
            if is_reduced:
                advice = f'`reduction="{reduction}"` makes one number of the losses.'
            elif self.op.gives_one_per_row and self.method.axis is None and not is_named:
                advice = "Name the `axis` that is reduced."
            raise ShapeError(
                f"Shapes do not match: {describe(got)}, but {self.op.name} gives"
                f" {shape_text(adapted.bound_call.loop.result_shape)} here. {advice}"
            )
        return adapted

    def _gives_shape_of(self, got: Tensor, must_be_equal: bool) -> bool:
        loop, rows = self.bound_call.loop, self.bound_call.rows
        arrays = (tensor for tensor in loop.tensors.values() if tensor.count > 1)
        if not must_be_equal or not is_array(got) or not all(map(is_array, arrays)):
            return fits(got, loop.result_shape, loop.has_shape)
        if loop.result_count == 1 and not loop.result_shape:
            return got.count == 1
        # A reduced axis may be kept, with a length of 1.
        reduced = rows.axes[-1] if rows and rows.gives_one_per_row else None
        kept = tuple(1 if axis == reduced else size for axis, size in enumerate(loop.shape))
        return got.shape in (loop.result_shape, kept)

    def with_pytorch_defaults(self) -> Self | None:
        given = self.call.variant.parameters
        defaults = {name: v for name, v in self.op.pytorch_defaults.items() if name not in given}
        if not defaults:
            return None
        return replace(self, call=replace(self.call, parameters={**self.parameters, **defaults}))

    def with_wide_constants(self) -> Self:
        return self.with_method(replace(self.method, wide_constants=True))

    @property
    def unavoidable(self) -> Set[Id]:
        # A GPU's approximate functions barely show in 16 bits. In f32 they err by many ULP, so
        # there they are a fault.
        return {Id.APPROXIMATE_FUNCTION} if self.fmt.width <= 16 else set()

    def behaviours(self, ids: Set[Id]) -> Iterator[KnownBehaviour]:
        """A behaviour that only widens the error bound includes those before it, so all combine."""
        # If the user names a method, the kernel is held to just that one.
        if self.method.compute is not Compute.IDEAL or isinstance(self.fmt, IntegerFormat):
            return
        forms, wider = self.call.forms, self
        if Id.APPROXIMATE_FUNCTION in ids and self.call.on_gpu:
            wider = wider._with(approximates=True)
            description = "The errors fit a GPU's approximate f32 tanh or log."
            # The look-alike: a kernel that has the GPU's formula but accurate functions. Its errors
            # come from that formula's cancellation, which is a fault.
            usual = self._with_forms(usual=forms.on_gpu[-1]) if forms.on_gpu else None
            accurate = usual._with(compute=Compute.FUSED) if usual else None
            yield KnownBehaviour(
                Id.APPROXIMATE_FUNCTION, description, wider, Replay.NONE, look_alike=accurate
            )
        if Id.F32_FORMULA in ids and forms.textbook:
            wider = wider._with_forms(in_f32=(*forms.in_f32, *forms.textbook))
            yield KnownBehaviour(
                Id.F32_FORMULA, "The formula cancels or overflows in f32.", wider, Replay.NONE
            )
        if Id.STEPWISE in ids and not self.call.is_formula and self.fmt is not F32:
            wider = wider._with_forms(pytorch=(*forms.pytorch, forms.usual, *forms.textbook))
            description = f"Intermediate results are rounded to {self.fmt.name}."
            yield KnownBehaviour(Id.STEPWISE, description, wider, Replay.NONE, Id.STEPWISE)
        for fmt, cause in accumulators_with(ids) if self.bound_call.rows else ():
            for method, description in self.bound_call.methods_with_accumulator(fmt):
                yield KnownBehaviour(cause, description, self.with_method(method), Replay.NEARLY)
            if fmt in ACCUMULATOR_IDS:
                description = f"The errors fit sums that are kept in {fmt.name}."
                in_trees = wider._with(tree_accumulator=fmt)
                yield KnownBehaviour(cause, description, in_trees, Replay.NONE, Id.STEPWISE)

    def _with(self, **changes: Any) -> Self:
        return self.with_method(replace(self.method, **changes))

    def _with_forms(self, **changes: Any) -> Self:
        return replace(self, call=replace(self.call, forms=replace(self.call.forms, **changes)))

    def replays_at(self, variants: Sequence[Self], positions: Array) -> list[Array]:
        sample = self.reference.at(positions)
        return [sample.run(variant.bound_call.result) for variant in variants]

    def _is_seldom_cast(self, tensor: Tensor) -> bool:
        """A scalar, an array in another narrow format, or any input of an fp8 kernel."""
        return bool(tensor.count == 1 or tensor.narrow_format or self.fmt.width < 16)

    def cast_choices(self) -> CastChoices:
        # A method that is expected bit for bit casts every input.
        names = self.wide_inputs if self.method.compute is Compute.IDEAL else ()
        seldom_cast = (name for name in names if self._is_seldom_cast(self.inputs[name]))
        usual = tuple(seldom_cast) if self._tells_scalars_apart else ()
        sizes = range(len(names) + 1) if len(names) <= _MOST_INPUTS_IN_SUBSETS else (0, len(names))
        subsets = (subset for size in sizes for subset in combinations(names, size))
        return CastChoices(usual, [subset for subset in subsets if subset != usual], True)

    @property
    def cast_inputs(self) -> Mapping[str, Tensor]:
        names = (name for name in self.wide_inputs if name not in self.method.uncast)
        return {name: self.inputs[name] for name in names}

    @property
    def castable_inputs(self) -> Mapping[str, Tensor]:
        return {i.name: self.inputs[i.name] for i in self.call.inputs if i.is_cast}

    def results_with_rounded_constants(self, positions: Array) -> list[Array]:
        return list(self.reference.at(positions).with_rounded_constants())

    @property
    def hint(self) -> str | None:
        left_out = [f"`{i.keyword}`" for i in self.op.optional_inputs if i not in self.call.inputs]
        return (
            f"If the kernel takes a {' or '.join(left_out)}, give that too." if left_out else None
        )
