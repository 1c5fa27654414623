"""Prepares a message for the command line, where its keywords are spelled as flags."""

import re
import shutil
import sys
import textwrap

from bf16cli.text import printable

_KEYWORD = re.compile(r'`([a-z][a-z0-9_]*)(?:="?([^`"]*)"?)?`')


def _flag(keyword: re.Match[str]) -> str:
    name, value = keyword[1].replace("_", "-"), keyword[2]
    if value in (None, "True", "False"):
        return f"--no-{name}" if value == "False" else f"--{name}"
    return f"--{name} {value}"


def as_flags(text: str) -> str:
    return _KEYWORD.sub(_flag, text)


def for_stderr(message: str) -> str:
    """Wraps it on a terminal, which would break in the middle of a word or of a flag."""
    text = printable(as_flags(message))
    if not sys.stderr.isatty():
        return text
    width = shutil.get_terminal_size().columns
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)
