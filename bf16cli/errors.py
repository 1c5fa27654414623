"""The one error that users are meant to see."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad usage or bad input. The message names the place, the cause and what to do."""

    # Further arguments are lines to show below the message as they are. A message names an
    # option as a keyword in backticks, `overflow="allow"`, which the command spells as its flag.
    __module__ = "bf16cli"

    def __str__(self) -> str:
        return "\n  ".join(self.args)


class ShapeError(InputError):
    """The output under test has the wrong shape, which in an assertion is a failure."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
