"""Pairs the tensors of two checkpoints by name."""

from bf16cli.commands.compare.record import ShapeMismatch
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.stats.report_options import ReportOptions
from bf16cli.tensors.pairing import differ_in_shape, fits
from bf16cli.tensors.tensor import Source, Tensor

# A tensor under test, and its reference.
Pair = tuple[Tensor, Tensor]


def pairs_by_name(got: Source, reference: Source) -> bool:
    """True of two checkpoints, unless each holds only the same tensor, which gets a full report."""
    mine, theirs = ([(t.name, t.shape) for t in source.tensors] for source in (got, reference))
    is_one_pair = mine == theirs and len(mine) == 1 and got.tensors[0].element.is_float
    return got.is_checkpoint and reference.is_checkpoint and not is_one_pair


@fast_dataclass
class Pairing:
    pairs: list[Pair]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]

    @classmethod
    def by_name(cls, got: Source, reference: Source, report_options: ReportOptions) -> "Pairing":
        def pairs(a: Tensor, b: Tensor) -> bool:
            return fits(a, b.shape) and not (
                report_options.wants_equal_shapes and differ_in_shape(a, b)
            )

        theirs, mine = ({t.name: t for t in source.tensors} for source in (reference, got))
        common = [(mine[name], theirs[name]) for name in mine if name in theirs]
        return cls(
            [(a, b) for a, b in common if pairs(a, b)],
            [name for name in mine if name not in theirs],
            [name for name in theirs if name not in mine],
            [ShapeMismatch(a.name, a.shape, b.shape) for a, b in common if not pairs(a, b)],
        )

    @property
    def is_complete(self) -> bool:
        return not (self.only_in_got or self.only_in_reference or self.shape_mismatches)
