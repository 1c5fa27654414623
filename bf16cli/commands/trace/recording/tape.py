"""What is kept of a narrow run: each op, the errors that it made, and the memory that it used."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from bf16cli.commands.trace.recording.module_outputs import ModuleOutputs
from bf16cli.commands.trace.sites import Site
from bf16cli.dispatch.op_call import OpCall
from bf16cli.dispatch.shadow_store import Shadow, StorageView


@dataclass(eq=False)
class Provenance:
    """Where the values of a shadowed storage come from. The recorder tags each one with this."""

    # The last site that wrote to it.
    writer: Site
    # The site at which its NaN and inf began, if it has any.
    not_finite_origin: Site | None = None
    # If it holds a cast tensor: the site of that cast, for each module that owns the tensor.
    casts: dict[str, Site] = field(default_factory=dict)


def provenance(shadow: Shadow) -> Provenance:
    tag: Provenance = shadow.view.storage.tag
    return tag


@dataclass
class TapeOperand:
    """A tensor argument that brings an error with it."""

    number: int
    view: StorageView
    # Its narrow value less its shadow, if the backward pass needs that.
    difference: Tensor | None = None
    # The site of a cast, if that difference comes straight from one.
    cast: Site | None = None


@dataclass
class TapeResult:
    """A floating-point tensor that an op returned or wrote to."""

    number: int
    view: StorageView
    # Whether the op made the storage, or only wrote into it.
    is_new: bool
    # The errors that enter the run here, each with the site that caused it.
    errors: list[tuple[Site, Tensor]] = field(default_factory=list)
    # Marks its NaN and inf. Their later effects count against the site at which they began.
    not_finite: Tensor | None = None
    # The error that it gets from its operands, if a derivative would be too rough a guide to that.
    propagated: Tensor | None = None


@dataclass
class TapeOp:
    """All that the backward pass needs of one op."""

    site: Site
    call: OpCall
    results: list[TapeResult]
    operands: list[TapeOperand]
    # The arguments at which to take its derivative: half way between the two runs.
    midpoint: list[Tensor]


@dataclass
class TapeGap:
    """An op that no gradient can pass. Its operands have their differences."""

    site: Site
    operands: list[TapeOperand]
    # The relative L2 error of the operands together.
    error: float


@dataclass(eq=False)
class Tape:
    # The narrow format.
    dtype: Any
    module_outputs: ModuleOutputs
    ops: list[TapeOp | TapeGap] = field(default_factory=list)
    # Whether some shares were estimated across a gap.
    has_bridged_gap: bool = False
    sites: list[Site] = field(default_factory=list)
    # The shadow of each of the model's outputs, by name.
    outputs: dict[str, Shadow | None] = field(default_factory=dict)
    # The sites whose flipped decisions a later op used, as an ordered set.
    flipped: dict[Site, None] = field(default_factory=dict)
    # For each op that made a NaN or inf of finite arguments, as 0/0 does: the gradients from which
    # a backward pass finds who made those arguments wrong.
    invalid_ops: dict[Site, list[tuple[TapeOperand, Tensor]]] = field(default_factory=dict)

    def producer_of(self, output: str) -> Site | None:
        """The last op that did more to an output than copy it."""
        shadow = self.outputs[output]
        site = provenance(shadow).writer if shadow else None
        while site and site.op in ("to_copy", "clone") and site.sources:
            site = site.sources[0]
        return site

    def not_finite_origin(self, output: str) -> Site | None:
        shadow = self.outputs[output]
        return provenance(shadow).not_finite_origin if shadow else None
