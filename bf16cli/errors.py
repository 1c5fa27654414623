"""The one error that users are meant to see."""

from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or bad input. The message names the place, the cause and what to type.

    Further arguments are lines to show below it as they are.
    """

    def __str__(self) -> str:
        return str(self.args[0])


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    from difflib import get_close_matches

    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
