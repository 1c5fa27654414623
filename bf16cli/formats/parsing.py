"""Numbers and bit patterns, as people type them."""

import re

from bf16cli.errors import InputError
from bf16cli.formats.elements import Format
from bf16cli.formats.scalar import Number
from bf16cli.text import quoted

# The exact decimal of any double has under 1,100 characters.
MAX_NUMBER_LENGTH = 2000
# Past these powers every format has long overflowed or underflowed, so larger ones are clamped.
_MAX_DECIMAL_EXPONENT = 2 * MAX_NUMBER_LENGTH
_MAX_BINARY_EXPONENT = 8 * MAX_NUMBER_LENGTH

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_DECIMAL = re.compile(rf"({_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e([+-]?[0-9]+))?f?")
# The rarer spellings are compiled when they are first tried, which keeps the start quick.
_HEX_FLOAT = r"0x(?=\.?[0-9a-f])([0-9a-f]*)(?:\.([0-9a-f]*))?p([+-]?[0-9]+)f?"
_RATIO = r"([0-9]+)/([0-9]+)"
_NAN = r"[qs]?nan(\(\w*\))?|1\.#(ind|qnan|snan)0*"
_INFINITY = r"inf(inity)?|\N{INFINITY}|1\.#inf0*"
_PREFIXED_HEX = re.compile("0x[0-9a-f]+")
_VERILOG = r"([0-9]{0,3})'([hbd])([0-9a-f]+)"


def _clamp(exponent: str | None, limit: int) -> int:
    return max(-limit, min(limit, int(exponent))) if exponent else 0


def _scaled(digits: int, base: int, exponent: int) -> tuple[int, int]:
    return (digits * base**exponent, 1) if exponent >= 0 else (digits, base**-exponent)


def _size(body: str) -> tuple[int, int] | None:
    """As the ratio of a `Number`."""
    if match := _DECIMAL.fullmatch(body):
        whole, _, fraction = match[1].replace("_", "").partition(".")
        exponent = _clamp(match[2], _MAX_DECIMAL_EXPONENT) - len(fraction)
        return _scaled(int(whole + fraction), 10, exponent)
    if match := re.fullmatch(_HEX_FLOAT, body):
        fraction = match[2] or ""
        exponent = _clamp(match[3], _MAX_BINARY_EXPONENT) - 4 * len(fraction)
        return _scaled(int(match[1] + fraction, 16), 2, exponent)
    if (match := re.fullmatch(_RATIO, body)) and int(match[2]):
        return int(match[1]), int(match[2])
    if re.fullmatch(_INFINITY, body):
        return 1, 0
    return (0, 0) if re.fullmatch(_NAN, body) else None


def try_number(text: str) -> Number | None:
    """The exact value of a decimal, hex float, fraction, inf or nan; None for anything else."""
    if len(text) > MAX_NUMBER_LENGTH:
        return None
    body = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    size = _size(body[1:] if body.startswith(("-", "+")) else body)
    return None if size is None else Number(body.startswith("-"), *size)


def parse_number(text: str) -> Number:
    number = try_number(text)
    if number is not None:
        return number
    if len(text) > MAX_NUMBER_LENGTH:
        raise InputError(f"{quoted(text)} is too long: the limit is {MAX_NUMBER_LENGTH:,} digits.")
    if re.fullmatch(r"0[xXbB][0-9a-fA-F_]+", text.strip()):
        raise InputError(
            f"{quoted(text)} looks like a bit pattern, not a number. Try: bf16 decode {text}"
            " (a hex float needs its p, as in 0x1.8p3)."
        )
    raise InputError(
        f"{quoted(text)} is not a number. Write it like 3.14, -1e-3, 1/3, 0x1.8p3, inf or nan."
    )


def _read_word(word: str, fmt: Format, decimal: bool) -> int:
    if _PREFIXED_HEX.fullmatch(word):
        return int(word, 16)
    if decimal and re.fullmatch(r"[+-]?[0-9]+", word):
        value = int(word)
        return value + (1 << fmt.width) if -(1 << fmt.width - 1) <= value < 0 else value
    digits = re.sub(r"[\s_|.:-]", "", word)
    if word[:1] in "01" and re.fullmatch(rf"(0b)?[01]{{{fmt.width}}}", digits):
        return int(digits, 2)
    word = word.replace("_", "")
    if (match := re.fullmatch(_VERILOG, word)) and int(match[1] or fmt.width) == fmt.width:
        return int(match[3], {"h": 16, "b": 2, "d": 10}[match[2]])
    # A full-width word is hex even where it reads as binary: 0b10 is 0x0B10.
    if len(word) != fmt.hex_digits and re.fullmatch(r"0b[01]+", word):
        return int(word, 2)
    if re.fullmatch(r"0x[0-9a-f]+" if decimal else r"(0x)?[0-9a-f]+", word):
        return int(word, 16)
    raise ValueError(word)


def parse_bits(text: str, fmt: Format, decimal: bool = False, option: str = "dtype") -> int:
    """`option` is the one that named the format. Only beside `dtype` is there a `decimal`."""
    word = text.strip().lower()
    try:
        bits = _read_word(word, fmt, decimal) if len(word) <= MAX_NUMBER_LENGTH else -1
    except ValueError:
        bits = -1
    if 0 <= bits < 1 << fmt.width:
        return bits
    if decimal:
        advice = f"Give an integer from {-(1 << fmt.width - 1)} to {(1 << fmt.width) - 1}."
    elif option == "dtype" and re.fullmatch(r"-?[0-9]{1,10}", word):
        advice = "Digits are read as hex; add `decimal=True` for a decimal integer."
    elif re.fullmatch(r"(0x)?[0-9a-f]{5,8}", word):
        advice = f'It has more than {fmt.width} bits; for an f32 pattern use `{option}="f32"`.'
    elif try_number(word):
        advice = f"It looks like a number. Try: bf16 encode {text}"
    else:
        advice = f"Write {fmt.hex_digits} hex digits or {fmt.width} binary digits."
    raise InputError(f"{quoted(text)} is not a bit pattern of {fmt.name}. {advice}")
