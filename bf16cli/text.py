"""Small pieces of wording that messages in every layer share."""

import re
import shlex
from collections.abc import Sequence


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def quoted(text: str, limit: int = 40) -> str:
    """A piece of the user's text, short enough to stand inside a sentence."""
    return f"'{text}'" if len(text) <= limit else f"'{text[:limit]}...'"


def typed(operand: str) -> str:
    """An operand as it must be typed in a shell."""
    return shlex.quote(operand)


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def spelled(count: int) -> str:
    """To begin a sentence."""
    words = ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
    return words[count - 1] if 0 < count <= len(words) else f"{count:,}"


def listed(names: Sequence[str], limit: int = 6) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def percent(share: float) -> str:
    """A share that reads 0% or 100% only when it is exactly that."""
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return "99.9%"
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


def shape_text(shape: Sequence[int]) -> str:
    return f"({', '.join(map(str, shape))})"


def index_text(index: Sequence[int]) -> str:
    return f"[{','.join(map(str, index))}]"


def joined(words: Sequence[str]) -> str:
    """As in 'a, b and c'."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def in_layer_order(name: str) -> list[str]:
    """A sort key that puts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]
