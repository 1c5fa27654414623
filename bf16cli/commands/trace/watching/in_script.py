"""Starts a watcher in a script's process, and saves what it finds."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bf16cli.commands.trace.script.channel import Channel
from bf16cli.commands.trace.watching.watcher import Watcher

# The counts of calls and steps are saved this often, in case the script is killed.
_SAVE_SECONDS = 2


@contextmanager
def watch_script(channel: Channel) -> Iterator[None]:
    process, saved_at = os.getpid(), time.monotonic()

    def save(is_news: bool) -> None:
        nonlocal saved_at
        if (is_news or time.monotonic() > saved_at + _SAVE_SECONDS) and os.getpid() == process:
            channel.write("outcome", watcher.outcome())
            saved_at = time.monotonic()

    watcher = Watcher(channel.read("request"), save, channel.note_missed)
    with watcher.watching():
        yield
