"""A call of a formula on its paired inputs, and the evaluations that can be made of it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import Format
from bf16cli.ops.call import Call
from bf16cli.ops.chains import gives_one_per_row
from bf16cli.ops.compiler import Policy
from bf16cli.ops.expression import walk
from bf16cli.ops.op import WEIGHT, Compute, Extent, Op, Role
from bf16cli.reference.formula.elementwise import ElementwiseLoop
from bf16cli.reference.formula.loop import Ending, Evaluation, Loop
from bf16cli.reference.formula.rows import RowLoop
from bf16cli.reference.formula.totals import TotalLoop
from bf16cli.reference.method import Method
from bf16cli.report.records import Subject
from bf16cli.tensors.pairing import pair, spread_weight
from bf16cli.tensors.tensor import Tensor
from bf16cli.tensors.views import transposed
from bf16cli.text import shape_text

# The blocks that PyTorch's CUDA cumsum chooses from, by the shape of its input.
_SCAN_BLOCKS = (32, 64, 128, 256, 512, 1024)


@fast_dataclass
class BoundCall:
    """A call that is bound to its inputs. The name has nothing to do with the error bound."""

    call: Call
    method: Method
    loop: Loop

    @property
    def fmt(self) -> Format:
        return self.method.fmt

    @property
    def rows(self) -> RowLoop | None:
        """The loop, if the op works on whole rows. None if it works element by element."""
        return self.loop if isinstance(self.loop, RowLoop) else None

    @property
    def is_along_last_axis(self) -> bool:
        return bool(self.rows and self.rows.axes == tuple(sorted(self.rows.axes)))

    @cached_property
    def fused(self) -> Evaluation:
        """The usual formula in f32, on the cast inputs."""
        rounding, parameters = self.method.rounding, tuple(self.call.parameters.items())
        if divisor := self.call.divisor:
            count = divisor.given if WEIGHT.name in self.method.uncast else divisor.cast
            parameters += (("n", count), ("stored_n", divisor.stored))
        policy = Policy(
            self.fmt,
            Compute.FUSED,
            rounding,
            wide_literals=self.method.wide_constants,
            approximates=self.method.approximates,
            tree_accumulator=self.method.tree_accumulator,
        )
        return Evaluation(self.call.formula.root, policy, rounding.for_inputs(), parameters)

    @cached_property
    def exact(self) -> Evaluation:
        """The accurate form on the cast inputs, left in f64."""
        ideal = self.fused.under(compute=Compute.IDEAL)
        return replace(ideal, root=self.call.accurate, ending=Ending.RAW)

    @property
    def reference(self) -> Evaluation:
        """The accurate form on the inputs as given, left in f64."""
        given = {"n": self.call.divisor.given} if self.call.divisor else {}
        parameters = tuple((dict(self.exact.parameters) | given).items())
        return replace(self.exact, input_rounding=None, parameters=parameters)

    @property
    def result(self) -> Evaluation:
        """What the method gives, as stored in the format."""
        # A loss's accumulator belongs to its total, so it does not apply to the separate losses.
        has_accumulator = self.call.ends_reduced or not self.call.reduction
        accumulator = self.method.accumulator if has_accumulator else None
        return self.evaluation(self.method.compute).under(
            accumulator=accumulator, scan_block=self.method.scan_block
        )

    @property
    def totalled(self) -> "BoundCall":
        """A loss, with its reduction as the one result."""
        call = replace(self.call, ends_reduced=True)
        if not self.rows:
            return bind_tensors(call, self.loop.tensors, self.method)
        return BoundCall(call, self.method, TotalLoop(**vars(replace(self.rows, result_shape=()))))

    def written_as(self, form: str) -> Evaluation:
        return replace(self.fused, root=self.call.node(form))

    def evaluation(self, compute: Compute) -> Evaluation:
        if compute is Compute.IDEAL:
            return replace(self.exact, ending=Ending.STORED)
        if compute is Compute.STEPWISE and (forms := self.call.forms).partly_rounded:
            form = forms.partly_rounded if self.is_along_last_axis else forms.off_last_axis
            return self.written_as(form) if form else self.fused
        return self.fused.under(compute=compute)

    def framework_evaluations(self) -> list[Evaluation]:
        """The op as the frameworks compute it."""
        evaluations = [self.fused]
        for form in self.call.narrow:
            compute = Compute.STEPWISE if form.rounds_each_step else Compute.FUSED
            evaluations.append(replace(self.fused, root=form.root).under(compute=compute))
        return evaluations

    def methods_with_accumulator(self, fmt: Format) -> Iterator[tuple[Method, str]]:
        """The ways to keep its sums in this format that can be repeated, each described."""
        narrow = replace(self.method, compute=Compute.FUSED, accumulator=fmt)
        description = f"Every partial sum is rounded to {fmt.name}"
        yield narrow, f"{description}."
        yield replace(narrow, compute=Compute.STEPWISE), f"{description}."
        if self.rows and any(node.function == "cumsum" for node in walk(self.call.formula.root)):
            for block in _SCAN_BLOCKS:
                tree = f"in a tree on blocks of {block:,}, as in PyTorch's CUDA kernel"
                yield replace(narrow, scan_block=block), f"{description}, {tree}."

    def subject(self) -> Subject:
        call, loop, method = self.call, self.loop, self.method
        direction = "backward from y" if call.variant.from_output else "backward"
        usual = Compute.STEPWISE if call.forms.partly_rounded else call.op.default_compute
        return Subject(
            op=call.op.name,
            dtype=self.fmt.name,
            compute=method.compute.value,
            rounding=method.rounding.mode.value,
            count=loop.count,
            shape=loop.shape,
            result_shape=loop.result_shape,
            input_names=tuple(loop.tensors),
            parameters=dict(call.parameters),
            direction=direction if call.variant.backward else "forward",
            system=call.op.system if method.compute is usual and not method.accumulator else None,
            reduction=call.reduction,
            ftz=method.rounding.ftz,
            is_partly_rounded=bool(call.forms.partly_rounded) and method.compute is usual,
            implied_inputs=tuple(
                i.name for i in call.inputs if i.keyword not in (None, *call.variant.keywords)
            ),
        )


def _elementwise_loop(
    call: Call, tensors: Mapping[str, Tensor], method: Method, axis: int | None = None
) -> ElementwiseLoop:
    """A weight of one axis lies along `axis`."""
    weights = {i.name: tensors[i.name] for i in call.inputs if i.role is Role.WEIGHT}
    if call.is_formula:
        # Beside rows of its length, a vector is a weight or a bias.
        widths = {t.shape[-1:] for t in tensors.values() if t.count > math.prod(t.shape[-1:])}
        weights = {name: t for name, t in tensors.items() if t.shape in widths and t.has_shape}
        # And a column holds one value for each row.
        columns = {(*t.shape[:-1], 1) for t in tensors.values() if t.shape[1:] and t.shape[-1] > 1}
        weights |= {name: t for name, t in tensors.items() if t.shape in columns and t.count > 1}
    paired, leader = pair({name: t for name, t in tensors.items() if name not in weights})
    if leader is None or leader.count == 1:
        paired, leader = pair(tensors)
    else:
        for name, weight in weights.items():
            paired[name] = spread_weight(weight, leader, axis)
    shape, has_shape = (leader.shape, leader.has_shape) if leader else ((), False)
    # A number counts as a list of one.
    shape = shape if shape or has_shape else (1,)
    ordered = {i.name: paired[i.name] for i in call.inputs}
    quicker = {call.accurate: [*map(call.node, forms)]} if (forms := call.forms.quick) else {}
    count = math.prod(shape)
    signature = tuple(
        replace(i, is_cast=False) if i.name in method.uncast else i for i in call.inputs
    )
    return ElementwiseLoop(method.fmt, signature, ordered, shape, has_shape, shape, count, quicker)


def axis_of(op: Op, axis: int | None, shape: tuple[int, ...]) -> int | None:
    """The axis that the op reduces, or None if it reduces all of them."""
    rank = max(len(shape), 1)
    if axis is None:
        usual = {Extent.LAST_AXIS: rank - 1, Extent.CLASSES: min(1, rank - 1)}
        return usual.get(op.reduces or Extent.EVERYTHING)
    if not -rank <= axis < rank:
        raise InputError(f"`axis={axis}` is out of range for shape {shape_text(shape)}.")
    return axis % rank


def _row_loop(call: Call, tensors: Mapping[str, Tensor], method: Method) -> RowLoop:
    has_classes, axis = call.op.reduces is Extent.CLASSES, method.axis
    axis = axis_of(call.op, axis, tensors["x"].shape) if has_classes else axis
    flat = _elementwise_loop(call, tensors, method, axis)
    shape, rank, axis = flat.shape, len(flat.shape), axis_of(call.op, axis, flat.shape)
    if not rank or axis is None:
        kept, axes = tuple[int, ...](), tuple(range(rank))
    else:
        kept = tuple(other for other in range(rank) if other != axis)
        axes = (*kept, axis)
    rows = tuple(shape[other] for other in kept)
    one_per_row = (call.op.gives_one_per_row and not call.variant.backward) or call.ends_reduced
    if call.is_formula:
        arrays = [name for name, tensor in tensors.items() if tensor.count > 1]
        one_per_row = gives_one_per_row(call.formula.root, arrays)
    return RowLoop(
        method.fmt,
        flat.signature,
        {name: transposed(t, axes) if t.count > 1 else t for name, t in flat.tensors.items()},
        shape,
        flat.has_shape,
        rows if one_per_row else shape,
        flat.count // math.prod(rows),
        axes,
        one_per_row,
    )


def bind_tensors(call: Call, tensors: Mapping[str, Tensor], method: Method) -> BoundCall:
    if method.axis is not None and not call.op.reduces:
        raise InputError(f"`axis` belongs to the reductions, and {call.op.name} is not one.")
    if method.accumulator and method.compute is Compute.IDEAL:
        raise InputError('`compute="ideal"` has no accumulator. Drop it, or drop `accumulate`.')
    if call.op.reduces or call.ends_reduced:
        bound_call = BoundCall(call, method, _row_loop(call, tensors, method))
        return bound_call.totalled if call.op.reduces and call.ends_reduced else bound_call
    return BoundCall(call, method, _elementwise_loop(call, tensors, method))
