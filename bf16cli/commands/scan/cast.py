"""The cast of a tensor to a format, with or without scales."""

import zlib
from typing import TYPE_CHECKING

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.arrays import Array, round_array
from bf16cli.formats.elements import Format
from bf16cli.formats.rounding import Rounding
from bf16cli.formats.scaled import AnyFormat, ScaledFormat, value_format
from bf16cli.tensors.tensor import Tensor, computed_from

if TYPE_CHECKING:
    from bf16cli.tensors.scaling import Scaling


@fast_dataclass
class Cast:
    fmt: AnyFormat
    rounding: Rounding
    # Whether stochastic rounding is seeded by the tensor's name too, as it is in a checkpoint.
    by_name: bool = False
    # Added to that seed, so that a second cast of the same tensor gets other random numbers.
    seed_offset: int = 0

    @property
    def result_format(self) -> Format:
        return value_format(self.fmt)

    def _stream(self, tensor: Tensor) -> int:
        name_hash = zlib.crc32(tensor.name.encode(errors="replace")) if self.by_name else 0
        return self.seed_offset + name_hash

    def scaling(self, tensor: Tensor) -> "Scaling | None":
        if not isinstance(self.fmt, ScaledFormat):
            return None
        from bf16cli.tensors.scaling import Scaling

        return Scaling(tensor, self.fmt, self.rounding, self._stream(tensor))

    def apply(self, tensor: Tensor, values: Array, start: int) -> Array:
        """Rounds the tensor's values that begin at `start`. Only for a format without scales."""
        fmt, rounding = self.result_format, self.rounding
        if tensor.element.fmt is fmt and not rounding.ftz and not rounding.saturate:
            return values
        try:
            return round_array(values, fmt, rounding, start, self._stream(tensor))
        except InputError as error:
            raise InputError(f"{tensor.label} holds NaN. {error}") from None

    def result(self, tensor: Tensor) -> Tensor:
        """The values after the cast, as f32."""
        if scaling := self.scaling(tensor):
            return scaling.result()
        return computed_from(
            tensor, lambda start, stop: self.apply(tensor, tensor.values(start, stop), start)
        )
