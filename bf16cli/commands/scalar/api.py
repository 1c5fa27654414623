"""`encode`, `decode`, `round` and `limits`. None of them loads NumPy for a few values."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast

from bf16cli.commands.scalar.describe import Describer
from bf16cli.commands.scalar.limits import limits_of
from bf16cli.commands.scalar.options import (
    DecodeKeywords,
    DecodeSettings,
    EncodeKeywords,
    EncodeSettings,
)
from bf16cli.commands.scalar.record import Decoded, Encoded, Limit, Rounded
from bf16cli.errors import InputError
from bf16cli.formats import scalar
from bf16cli.formats.elements import BF16, F32, FLOAT_FORMATS, FloatFormat
from bf16cli.formats.parsing import parse_bits, parse_number
from bf16cli.formats.printing import exact
from bf16cli.formats.scalar import Number
from bf16cli.formats.scaled import ScaledFormat
from bf16cli.options.keywords import Dtype
from bf16cli.options.parse import format_of
from bf16cli.report.base import Report
from bf16cli.report.json import plain

if TYPE_CHECKING:
    from bf16cli.commands.scalar.block_record import Scaled
    from bf16cli.report.screen import Screen

# From this many values at once, NumPy saves more time than it takes to load.
_BULK = 2000
# Decoded lines are cached. The cache can hold every 16-bit pattern, written in four ways.
_CACHED_LINES = 1 << 18

Record = TypeVar("Record", Decoded, Encoded, Rounded, "Scaled")


class Numbers(Report, Generic[Record]):
    """A record for each value, by index. With one value, its fields are attributes too."""

    def __init__(self, records: list[Record], fmt: FloatFormat) -> None:
        self._records: list[Record] = records
        self._fmt = fmt

    def __getitem__(self, index: int) -> Record:
        return self._records[index]

    def __iter__(self) -> Iterator[Record]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or len(self) != 1:
            raise AttributeError(name)
        return getattr(self[0], name)

    def to_dict(self) -> Any:
        """The command's JSON: a list with one object for each value."""
        return plain(self._records)

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.scalar.screen import show_numbers

        show_numbers(screen, cast(list[Decoded | Rounded], self._records), self._fmt)


class ScaledNumbers(Numbers["Scaled"]):
    """The values are one row of a tensor, and share its blocks' scales."""

    def __init__(self, records: list["Scaled"], fmt: ScaledFormat) -> None:
        super().__init__(records, fmt.scale)
        self._scaled = fmt

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.scalar.blocks_screen import show_blocks

        show_blocks(screen, self._records, self._scaled)


class LimitsReport(Report):
    """The limits by format's name. With one format, its limits are attributes too."""

    def __init__(self, tables: Mapping[str, Mapping[str, Limit]]) -> None:
        self._tables = tables

    def __getitem__(self, name: str) -> Mapping[str, Limit]:
        return self._tables[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        first, *others = self._tables.values()
        if others or name not in first:
            raise AttributeError(name)
        return first[name]

    def to_dict(self) -> Any:
        return plain(self._tables)

    def draw(self, screen: "Screen") -> None:
        from bf16cli.commands.scalar.limits_screen import show_limits

        show_limits(screen, self._tables)


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    for given in values:
        value = given.tolist() if hasattr(given, "tolist") else given
        if isinstance(value, (list, tuple, range)):
            yield from _flattened(value)
        else:
            yield value


def _pattern(
    word: Any, fmt: FloatFormat, decimal: bool = False, option: str = "dtype"
) -> tuple[str, int]:
    """The word as text to show, and its bits."""
    if isinstance(word, str):
        return word, parse_bits(word, fmt, decimal, option)
    try:
        bits = parse_bits(str(operator.index(word)), fmt, decimal=True)
    except TypeError:
        raise InputError(f"Bits are an integer or text, not a {type(word).__name__}.") from None
    return fmt.hex(bits), bits


class Encoder:
    """Takes values in batches, as stdin gives them. Stochastic rounding ignores the batching."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        settings = EncodeSettings.parse(options)
        (chosen,) = settings.formats
        # Values that share scales must come in one batch.
        self.scaled = chosen if isinstance(chosen, ScaledFormat) else None
        self.fmt = F32 if self.scaled else cast(FloatFormat, chosen)
        self.bits_of = settings.from_bits
        self._rounding, self._done = settings.rounding_rule, 0
        self._describer = Describer(self.fmt, self._rounding)

    def _number(self, value: Any) -> tuple[str, Number]:
        if self.bits_of:
            text, bits = _pattern(value, self.bits_of, option="from_bits")
            return text, Number.of(self.bits_of.value(bits))
        # A float stands for its shortest digits, as in 0.1. But one that is exactly a value or a
        # tie of f32 stands for itself, since those digits could round another way.
        if isinstance(value, float) and value / F32.spacing(value) % 0.5 == 0:
            return repr(value), Number.of(value)
        text = str(value)
        return text, parse_number(text)

    def _numbers(self, values: Iterable[Any]) -> list[tuple[int, str, Number]]:
        """Each value's position in the whole stream, its text and its exact value."""
        numbers = [(n, *self._number(v)) for n, v in enumerate(_flattened(values), self._done)]
        self._done += len(numbers)
        return numbers

    def _in_blocks(self, values: Iterable[Any], fmt: ScaledFormat) -> ScaledNumbers:
        from bf16cli.commands.scalar.describe_blocks import describe_row

        numbers = [(text, number) for _, text, number in self._numbers(values)]
        return ScaledNumbers(describe_row(numbers, fmt, self._rounding), fmt)

    def report(self, values: Iterable[Any]) -> Numbers[Encoded] | ScaledNumbers:
        if self.scaled:
            return self._in_blocks(values, self.scaled)
        records = [
            self._describer.encoded(text, number, position)
            for position, text, number in self._numbers(values)
        ]
        return Numbers(records, self.fmt)

    def explain(self, values: Iterable[Any]) -> Numbers[Rounded] | ScaledNumbers:
        if self.scaled:
            return self._in_blocks(values, self.scaled)
        records = []
        for n, text, number in self._numbers(values):
            word = parse_bits(text, F32) if self.bits_of is F32 else None
            records.append(self._describer.rounded(text, number, n, word))
        return Numbers(records, self.fmt)

    def lines(self, words: Sequence[str]) -> str:
        """The bits alone, which is much quicker; for a scaled format, the values."""
        if self.scaled:
            return "".join(f"{exact(r.value)}\n" for r in self._in_blocks(words, self.scaled))
        fmt, rounding = self.fmt, self._rounding
        if len(words) >= _BULK and not self.bits_of:
            from bf16cli.commands.scalar.bulk import encode_lines

            # It takes only plain decimals. Anything else takes the slow path below.
            with suppress(ValueError):
                text = encode_lines(words, fmt, rounding, self._done)
                self._done += len(words)
                return text
        numbers = self._numbers(words)
        return "".join(f"{fmt.hex(scalar.encode(v, fmt, rounding, n))}\n" for n, _, v in numbers)


class Decoder:
    def __init__(self, options: Mapping[str, Any]) -> None:
        settings = DecodeSettings.parse(options)
        self.fmt = settings.dtype
        self._decimal, self._describer = settings.decimal, Describer(self.fmt)
        self._line = lru_cache(_CACHED_LINES)(self._uncached_line)

    def _uncached_line(self, word: str) -> str:
        return exact(self.fmt.value(parse_bits(word, self.fmt, self._decimal))) + "\n"

    def report(self, words: Iterable[Any]) -> Numbers[Decoded]:
        patterns = (_pattern(word, self.fmt, self._decimal) for word in _flattened(words))
        return Numbers([self._describer.decoded(*pattern) for pattern in patterns], self.fmt)

    def lines(self, words: Sequence[str]) -> str:
        """The values alone, which is much quicker."""
        return "".join(map(self._line, words))


def encode(*values: Any, **options: Unpack[EncodeKeywords]) -> Numbers[Encoded] | ScaledNumbers:
    """Which bits does this number get, and how far off is it?

    A value is a number, or text such as "1/3", which is rounded from its digits.

    >>> encode(3.14).bits
    '0x4049'
    """
    return Encoder(options).report(values)


def decode(*words: Any, **options: Unpack[DecodeKeywords]) -> Numbers[Decoded]:
    """Which number are these bits? They are an integer, or text such as "0x4049".

    >>> decode(0x4049).value
    3.140625
    """
    return Decoder(options).report(words)


def round(*values: Any, **options: Unpack[EncodeKeywords]) -> Numbers[Rounded] | ScaledNumbers:
    """Why did this number round that way?

    >>> round(257).reason
    'tie'
    """
    return Encoder(options).explain(values)


def limits(*dtypes: Dtype, dtype: Dtype = None) -> LimitsReport:
    """What can these formats hold? "all" names them all, and the default is bf16.

    >>> limits("f16").max.value
    65504.0
    """
    asked = dtypes if dtype is None else (dtype, *dtypes)
    formats: list[FloatFormat] = []
    for given in _flattened(asked or [BF16.name]):
        for part in given.split(",") if isinstance(given, str) else [given]:
            is_all = isinstance(part, str) and part.lower() == "all"
            formats += FLOAT_FORMATS if is_all else [format_of(part, FLOAT_FORMATS)]
    return LimitsReport({fmt.name: limits_of(fmt) for fmt in formats})
