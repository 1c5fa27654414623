"""Spells the keywords in a message as the flags that they are on the command line."""

import re

_KEYWORD = re.compile(r'`([a-z][a-z0-9_]*)(?:="?([^`"]*)"?)?`')


def _flag(keyword: re.Match[str]) -> str:
    name, value = keyword[1].replace("_", "-"), keyword[2]
    if value in (None, "True", "False"):
        return f"--no-{name}" if value == "False" else f"--{name}"
    return f"--{name} {value}"


def as_flags(text: str) -> str:
    return _KEYWORD.sub(_flag, text)
