"""What `compare` returns for two checkpoints."""

from bf16cli.commands.check.record import Cause, Judgement
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.report.fields import Omissible, Unlisted
from bf16cli.report.records import Baseline


@fast_dataclass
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
    # The error that `max_error` limits, if that is given.
    limited_l2: Unlisted[float | None] = None
    # Of a quantised checkpoint. The second is the error of a plain cast of the original.
    max_abs_error: Omissible[float] = None
    plain_cast_rel_l2: Omissible[float] = None


@fast_dataclass
class ShapeMismatch:
    name: str
    got: tuple[int, ...]
    reference: tuple[int, ...]

    @property
    def is_transposed(self) -> bool:
        return self.reference == (*self.got[:-2], *self.got[-2:][::-1])


@fast_dataclass(kw_only=True)
class CheckpointRecord(Judgement):
    """The figures cover the tensors in `dtype`. The listed elements are the worst tensor's."""

    dtype: str
    count: int
    tensors: list[TensorVerdict]
    only_in_got: list[str]
    only_in_reference: list[str]
    shape_mismatches: list[ShapeMismatch]
    # The schemes of a quantised checkpoint.
    quantised: Omissible[list[str]] = None
    # With a baseline, `tensors` are in the order in which they were saved. This is the first that
    # fails with more error than the baseline allows.
    first_outgrowing: Omissible[str] = None

    @property
    def is_dump(self) -> bool:
        return sum(row.baseline is not None for row in self.tensors) > 1

    @property
    def has_baseline(self) -> bool:
        return any(row.baseline for row in self.tensors)

    @property
    def failing_tensor(self) -> str | None:
        return next((row.name for row in self.tensors if row.cause is self.cause), None)

    @property
    def format_of_figures(self) -> str | None:
        has_others = any(row.rel_l2 is not None and row.dtype != self.dtype for row in self.tensors)
        return self.dtype if has_others else None
