"""The keywords of one call once they are parsed: typed, and with their defaults.

Each command has a `...Keywords` dictionary type, which declares what a caller may pass and its
help, and a subclass of `Settings` with a field for each of those keywords.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.formats.elements import BF16
from bf16cli.formats.rounding import Mode, Rounding
from bf16cli.formats.scaled import AnyFormat, Rule, ScaledFormat
from bf16cli.options.keywords import DEFAULT_ROUNDING, DEFAULT_TOP
from bf16cli.options.parse import parse_keywords
from bf16cli.reporter import Reporter


@fast_dataclass(kw_only=True, eq=False)
class Settings:
    """Those that most commands have. One that a command does not take keeps its default."""

    keywords: ClassVar[type]

    # The keywords that the caller gave and did not switch off, in the caller's order.
    given: tuple[str, ...] = ()
    # A tuple where a list of formats was given, even a list of one.
    dtype: AnyFormat | tuple[AnyFormat, ...] | None = None
    scale_rule: str | None = None

    rounding: str = DEFAULT_ROUNDING
    seed: int = 0
    ftz: bool = False
    via_f32: bool = False
    overflow: str = "allow"

    header: bool | None = None
    decimal_comma: bool | None = None
    threads: int | None = None
    reporter: Reporter | None = None

    max_ulp: float | None = None
    rtol: float | None = None
    atol: float | None = None
    top: int = DEFAULT_TOP
    plot: str | None = None
    out: str | None = None
    force: bool = False

    @classmethod
    def parse(cls, keywords: Mapping[str, Any]) -> Self:
        values = parse_keywords(keywords, cls.keywords)
        given = tuple(name for name, value in values.items() if value is not False)
        return cls(given=given, **values)

    @property
    def formats(self) -> tuple[AnyFormat, ...]:
        """Those that `dtype` names, with the rule that `scale_rule` gives the MX ones."""
        formats = self.dtype if isinstance(self.dtype, tuple) else (self.dtype or BF16,)
        if self.scale_rule is None:
            return formats
        mx = [fmt for fmt in formats if isinstance(fmt, ScaledFormat) and fmt.is_mx]
        if not mx:
            raise InputError('`scale_rule` belongs to the MX formats, such as `dtype="mxfp4"`.')
        rule = Rule(self.scale_rule)
        return tuple(replace(fmt, rule=rule) if fmt in mx else fmt for fmt in formats)

    @property
    def rounding_rule(self) -> Rounding:
        saturates = self.overflow == "saturate"
        return Rounding(Mode(self.rounding), self.seed, self.ftz, self.via_f32, saturates)
