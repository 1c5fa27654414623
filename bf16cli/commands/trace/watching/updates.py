"""Shadows updates as they happen, and measures how much of each wanted change arrives.

An update is a narrow result that takes the place of an older tensor from which it was computed: a
weight, an optimizer's moment, an average or a running total. Updates work element by element, so
only a sample of each tensor is shadowed, and the cost does not grow with the model.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from bf16cli.commands.trace import thresholds
from bf16cli.commands.trace.sites import rounding_error, sample
from bf16cli.dispatch.op_call import OpCall, results_of, traits, written_tensors
from bf16cli.dispatch.source import Place
from bf16cli.dispatch.values import NARROW, is_float8, is_plain, tensors_in, widened

# Ops on lists of tensors, and the elementwise ops that PyTorch does not tag as such.
_ON_LISTS = ("foreach", "fused")
_COPYING = ("to", "to_copy", "copy")
_JOINING = ("cat", "stack")
# A running maximum or minimum is one of its terms, rounded once. Nothing adds up in it.
SELECTING = ("max", "min", "maximum", "minimum", "fmax", "fmin", "where", "clamp", "clamp_min")
# Gaussian noise is part of the wanted change, as in Langevin dynamics. No rounding uses it.
_NOISE = ("randn", "normal")
# In a loop that calls no model, shadowing stops after so many ops.
_MAX_OPS = 100_000


class Address(NamedTuple):
    """Where a tensor's values lie. It does not keep them alive."""

    storage: weakref.ref[Any]
    offset: int
    size: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Address":
        return cls(weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.numel())


class Role(Enum):
    WEIGHT = auto()
    GRADIENT = auto()
    # An optimizer's own tensor, such as a moment.
    STATE = auto()
    # Any other running sum or average.
    TOTAL = auto()


class Label(NamedTuple):
    """What a tensor is. All of an optimizer's tensors of one kind have one name."""

    role: Role
    name: str
    # The id of the weight to which a moment belongs, or of the group to which a weight does.
    owner: int = 0


class Update(NamedTuple):
    label: Label
    # The op that wrote the result.
    op: str
    place: Place
    dtype: Any
    size: int
    # The rms of the change that f32 would have made, and the fraction of it that arrived.
    wanted: float
    kept: float
    # A decay, such as 0.999, that was rounded away.
    lost_factor: float | None = None
    # The module whose buffer it is, if it is one.
    module: str | None = None
    # Whether it arrived in an f32 weight, which was then overwritten with its narrow copy.
    is_copied_back: bool = False


class LostEpsilon(NamedTuple):
    """A constant that was added to no effect, because it is 0 in the format."""

    value: float
    dtype: Any


class _Source(NamedTuple):
    """An older tensor: a sample of the values that it had, and the line that made it."""

    values: Tensor
    place: Place
    lost_factor: float | None = None


@dataclass
class _Shadowed:
    """The values at one address. Its tensors are samples."""

    real: Tensor
    shadow: Tensor
    # The older tensors of its size from which it was computed.
    sources: dict[Address, _Source] = field(default_factory=dict)
    op: str = ""
    place: Place = (None, None)
    dtype: Any = None


class UpdateShadows:
    """`origin_if_older` gives the line that made a tensor, or None if it is too new."""

    def __init__(self, origin_if_older: Callable[[Tensor], Place | None]) -> None:
        self._origin_if_older = origin_if_older
        self._shadowed: weakref.WeakKeyDictionary[Any, dict[Address, _Shadowed]]
        self._shadowed = weakref.WeakKeyDictionary()
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        # Stochastic rounding draws numbers or works on bits. What comes of those is not judged.
        self._dithered: weakref.WeakSet[Any] = weakref.WeakSet()
        # What comes of older tensors that were joined into one, as by parameters_to_vector.
        self._joined: weakref.WeakSet[Any] = weakref.WeakSet()
        # Samples of the f32 tensors that were read, among which may be master weights.
        self._wide: weakref.WeakKeyDictionary[Any, dict[Address, Tensor]]
        self._wide = weakref.WeakKeyDictionary()
        self._ops = 0
        self.lost_epsilon: LostEpsilon | None = None

    def prepare(
        self, op: Any, args: Any, kwargs: Any, place: Place
    ) -> Callable[[Any], None] | None:
        """Call it before the op runs, and what it returns with the op's result."""
        kind, tensors = traits(op), tensors_in((args, kwargs))
        is_bit_view = op is torch.ops.aten.view.dtype
        self._ops += 1
        if (op.is_view and not is_bit_view and kind.name != "to") or self._ops > _MAX_OPS:
            return None
        if not all(map(is_plain, tensors)):
            return None
        storages = [tensor.untyped_storage() for tensor in tensors]
        is_dithered = (kind.is_draw and not kind.name.startswith(_NOISE)) or is_bit_view
        is_dithered = is_dithered or any(storage in self._dithered for storage in storages)
        is_joined = kind.name in _JOINING and any(map(self._older, tensors))
        is_joined = is_joined or any(storage in self._joined for storage in storages)
        written = written_tensors(op, args, kwargs)
        is_elementwise = kind.is_pointwise or kind.name in _COPYING
        is_elementwise |= kind.name.startswith(_ON_LISTS) and not kind.name.endswith(
            ("norm", "max")
        )
        inputs = None
        if is_elementwise and kind.is_builtin and not is_dithered:
            inputs = self._sampled_inputs(kind.name, tensors)
        call = OpCall(op, args, kwargs, torch.float32) if inputs else None

        def finish(returned: Any) -> None:
            results = [tensor for tensor in results_of(returned, written) if is_plain(tensor)]
            for storage in (tensor.untyped_storage() for tensor in results):
                if is_dithered:
                    self._dithered.add(storage)
                if is_joined:
                    self._joined.add(storage)
                if not any(storage is other for other in storages):
                    self._made.add(storage)
            if call and inputs and not (op.is_view and results[0].dtype == tensors[0].dtype):
                self._shadow(call, args, inputs, results, place)

        return finish

    def is_unmeasured(self, weight: Tensor) -> bool:
        """Whether it has changed in a way that its shadow does not follow."""
        if weight.dtype not in NARROW or not is_plain(weight):
            return False
        storage, shadowed = weight.untyped_storage(), self._find(weight)
        is_followed = shadowed is not None and bool(shadowed.sources)
        return storage in self._dithered or (storage in self._joined and not is_followed)

    def _older(self, tensor: Tensor) -> Place | None:
        is_new = tensor.dtype not in NARROW or tensor.untyped_storage() in self._made
        return None if is_new else self._origin_if_older(tensor)

    def _find(self, tensor: Tensor) -> _Shadowed | None:
        return self._shadowed.get(tensor.untyped_storage(), {}).get(Address.of(tensor))

    def _sampled_inputs(self, name: str, tensors: list[Tensor]) -> list[_Shadowed] | None:
        """None unless one of them is an older tensor, or comes from one."""
        if not any(self._find(tensor) or self._older(tensor) for tensor in tensors):
            return None
        if any(t.is_complex() or is_float8(t) or not t.numel() for t in tensors):
            return None
        whole = tensors if name.startswith(_ON_LISTS) else torch.broadcast_tensors(*tensors)
        inputs = []
        for number, (tensor, expanded) in enumerate(zip(tensors, whole, strict=True)):
            # A single number keeps its shape, since some ops take no other.
            values = widened(sample(expanded) if tensor.dim() else tensor.clone())
            known = (
                self._find(tensor) if expanded.shape == tensor.shape or not tensor.dim() else None
            )
            is_overwritten = name.endswith("copy") and name != "to_copy" and number < len(whole) / 2
            if known and known.real.equal(values.flatten()) and not is_overwritten:
                inputs.append(_Shadowed(values, known.shadow.view(values.shape), known.sources))
            elif not is_overwritten and (place := self._older(tensor)):
                source = _Source(values.flatten(), place)
                inputs.append(_Shadowed(values, values, {Address.of(tensor): source}))
            else:
                inputs.append(_Shadowed(values, values))
            is_kept = tensor.dtype == torch.float32 and tensor.untyped_storage() not in self._made
            if is_kept and expanded.shape == tensor.shape:
                self._wide.setdefault(tensor.untyped_storage(), {})[Address.of(tensor)] = values
        return inputs

    def _shadow(
        self, call: OpCall, args: Any, inputs: list[_Shadowed], results: list[Tensor], place: Place
    ) -> None:
        # An op on lists of n tensors is n ops, each on every nth tensor.
        stride = len(args[0]) if call.name.startswith(_ON_LISTS) else 1
        constant = next((arg for arg in args if isinstance(arg, float)), None)
        wide_results = call.repeat([each.shadow for each in inputs])
        for number, (result, wide) in enumerate(zip(results, wide_results, strict=True)):
            if not result.is_floating_point() or is_float8(result):
                continue
            address, real = Address.of(result), widened(sample(result))
            own = inputs[number % stride :: stride]
            sources = {
                key: source
                for each in own
                for key, source in each.sources.items()
                if key.size == address.size
                and not (call.name in SELECTING and source.values.equal(each.shadow.flatten()))
            }
            if constant and result.dtype in NARROW:
                if call.name.endswith("mul") and 0 < constant < 1 and real.any():
                    for key, source in sources.items():
                        if source.values.equal(real):
                            sources[key] = source._replace(lost_factor=constant)
                elif call.name.endswith("add") and not torch.tensor(constant, dtype=result.dtype):
                    self.lost_epsilon = LostEpsilon(constant, result.dtype)
            if wide.numel() == real.numel():
                shadowed = _Shadowed(real, wide.flatten(), sources, call.name, place, result.dtype)
                self._shadowed.setdefault(result.untyped_storage(), {})[address] = shadowed

    def updates(
        self, before: Mapping[Address, Label], after: Mapping[Address, Label]
    ) -> Iterator[Update]:
        """Ask once, at the end. The labels are of the tensors as they were and as they are."""
        replacing, errors = [], defaultdict[int, list[tuple[Address, Tensor]]](list)
        for storage, by_address in list(self._shadowed.items()):
            for address, shadowed in by_address.items() if storage not in self._dithered else ():
                label = after.get(address, Label(Role.TOTAL, ""))
                if label.role is Role.GRADIENT:
                    continue
                if source := _replaced(address, shadowed, label, before):
                    replacing.append((address, shadowed, label, source))
                if source or label.role is Role.STATE or _is_only_error(shadowed):
                    errors[address.size].append((address, shadowed.real - shadowed.shadow))
        wide = defaultdict[int, list[Tensor]](list)
        for address, values in (item for each in self._wide.values() for item in each.items()):
            wide[address.size].append(values.flatten())
        for address, shadowed, label, source in replacing:
            change = measure_change(source.values, shadowed.real, shadowed.shadow)
            if change is None or shadowed.dtype not in NARROW:
                continue
            (wanted, kept), factor = change, source.lost_factor
            others = [error for other, error in errors[address.size] if other != address]
            # Nothing is lost either if an f32 tensor holds the value that was wanted.
            others += [shadowed.real - each.to(shadowed.real) for each in wide[address.size]]
            if _is_carried(shadowed, others):
                kept, factor = 1.0, None
            op, place = shadowed.op, shadowed.place
            yield Update(label, op, place, shadowed.dtype, address.size, wanted, kept, factor)


def measure_change(old: Tensor, new: Tensor, shadow: Tensor) -> tuple[float, float] | None:
    """The rms of the change that f32 would have made, and the fraction of it that arrived."""
    wanted, actual = shadow - old, new - old
    size = float(vector_norm(wanted))
    # A change that f32 hardly holds either is no loss. Nor is a NaN a change.
    least = torch.finfo(torch.float32).eps * float(vector_norm(old))
    if not least < size < math.inf or not actual.isfinite().all():
        return None
    return size / math.sqrt(len(wanted)), float((actual / size * (wanted / size)).sum())


def _is_only_error(shadowed: _Shadowed) -> bool:
    """Whether f32 would have nearly 0 there, as it would in the compensation of a Kahan sum."""
    most = thresholds.MAX_LEFT_BY_COMPENSATION * vector_norm(shadowed.real)
    return bool(vector_norm(shadowed.shadow) < most)


def _replaced(
    address: Address, shadowed: _Shadowed, label: Label, before: Mapping[Address, Label]
) -> _Source | None:
    """The source that had its memory or its label, or that its own line made the time before."""
    if address in shadowed.sources:
        return shadowed.sources[address]
    has_label = label.role is not Role.TOTAL
    earlier = [
        source
        for key, source in shadowed.sources.items()
        if (before.get(key) == label if has_label else source.place == shadowed.place)
        and (has_label or source.place[0])
    ]
    return min(earlier, key=lambda s: float(torch.dist(s.values, shadowed.shadow)), default=None)


def _is_carried(shadowed: _Shadowed, others: list[Tensor]) -> bool:
    """Whether another tensor has taken up the error, as the compensation of a Kahan sum does."""
    error, most = shadowed.real - shadowed.shadow, thresholds.MAX_LEFT_BY_COMPENSATION
    if len(error) < thresholds.FEW_VALUES:
        # A few values come that close by chance, but a compensation is right to a few roundings.
        most = thresholds.GROSS_ROUNDINGS * rounding_error(shadowed.dtype)
    if not others or not (size := vector_norm(error)):
        return False
    stacked = torch.stack([other.to(error.device) for other in others])
    left = torch.minimum(vector_norm(stacked - error, dim=1), vector_norm(stacked + error, dim=1))
    return bool((left <= most * size).any())
