"""The options of `match`."""

from collections.abc import Sequence
from typing import Annotated, TypedDict

from bf16cli.commands.check.options import allow_option
from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.options.keywords import About, Data, Top
from bf16cli.options.settings import Settings
from bf16cli.report.ids import Id

# Each widens the noise. The other behaviours that `check` can allow are within it already.
MATCH_ALLOWS = (Id.TF32_INPUTS, Id.BF16_ACCUMULATOR, Id.F16_ACCUMULATOR)


class MatchKeywords(TypedDict, total=False):
    strict: Annotated[bool, About("Also fail a kernel that rounds its steps.")]
    allow: Annotated[Data, allow_option(MATCH_ALLOWS)]
    sweep: Annotated[bool, About("Also try other values and strides, and look for a race.")]
    vary_sizes: Annotated[Data, About("The lengths of the axes that the sweep may shorten.")]
    top: Top


@fast_dataclass(kw_only=True, eq=False)
class MatchSettings(Settings):
    keywords = MatchKeywords

    strict: bool = False
    allow: frozenset[str] = frozenset()
    sweep: bool = False
    vary_sizes: int | Sequence[int] = ()

    @property
    def fails_usual(self) -> bool:
        """With `allow`, `strict` narrows the noise instead."""
        return self.strict and not self.allow

    def free_lengths(self) -> tuple[int, ...]:
        """Those of `vary_sizes`. It raises InputError for any that are of no use."""
        given = self.vary_sizes
        lengths = tuple(given) if isinstance(given, list | tuple | set) else (given,)
        if not all(type(length) is int and length > 1 for length in lengths):
            raise InputError(f"`vary_sizes` needs lengths of axes, each over 1, not {given!r}.")
        if lengths and not self.sweep:
            raise InputError("`vary_sizes` belongs to the sweep. Add `sweep=True`.")
        return tuple(dict.fromkeys(lengths))
