"""What the readers that work through another library share."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from bf16cli.errors import InputError


def library(name: str, place: str, kind: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(
            f"{place} is {kind}, which needs the {name} extra. Install it with: pip install {name}"
        ) from None


def reason_for(error: Exception) -> str:
    return (
        textwrap.shorten(str(error).partition("\n")[0], 120, placeholder=" ...")
        or type(error).__name__
    )


@contextmanager
def reporting_damage(place: str, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged file can make a parser raise nearly anything.
        raise InputError(
            f"{place} is truncated or damaged, or is not {kind} ({reason_for(error)})."
            " Download or save it again."
        ) from None
