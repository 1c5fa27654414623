"""What `compare` returns for two checkpoints."""

from bf16cli.frozen import frozen
from bf16cli.records.fields import Omissible, Unlisted
from bf16cli.records.verdict import Baseline, Cause, Judgement


@frozen
class TensorVerdict:
    name: str
    dtype: str
    shape: tuple[int, ...]
    count: int
    verdict: str
    mismatches: int
    failures: int
    max_steps: int | None = None
    rel_l2: float | None = None
    bias: float | None = None
    cause: Cause | None = None
    baseline: Omissible[Baseline] = None
    limited_l2: Unlisted[float | None] = None
    # Of a quantised checkpoint. The second is what our own cast of the original would cost.
    max_abs_error: Omissible[float] = None
    plain_cast_rel_l2: Omissible[float] = None


@frozen
class ShapeMismatch:
    name: str
    got: tuple[int, ...]
    reference: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        return self.reference == (*self.got[:-2], *self.got[-2:][::-1])


@frozen(kw_only=True)
class CheckpointRecord(Judgement):
    """Its figures cover the tensors of the main format, and its elements are the worst one's."""

    dtype: str
    count: int
    tensors: list[TensorVerdict]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]
    # The schemes of a quantised checkpoint.
    quantised: Omissible[list[str]] = None
