"""Runs two functions as `bf16 diff` runs two scripts, but in this process."""

import pickle
from functools import partial

import torch

from bf16cli.commands.diff.api import report_on
from bf16cli.commands.diff.options import DiffSettings
from bf16cli.commands.diff.record import Sides
from bf16cli.commands.diff.recording.in_script import record_script
from bf16cli.errors import InputError
from bf16cli.session import open_session


class _Channel(dict):
    read = dict.get

    def write(self, name, value):
        self[name] = pickle.loads(pickle.dumps(value))

    def note_missed(self, message):
        self["missed"].append(message)


def recorded(script, request):
    channel = _Channel(request=request, missed=[])
    with torch.random.fork_rng([]), record_script(channel):
        script()
    if isinstance(channel["outcome"], InputError):
        raise channel["outcome"]
    channel["outcome"].missed += dict.fromkeys(channel["missed"])
    return channel["outcome"]


def diff_of(script_a, script_b, **options):
    with open_session(DiffSettings.parse(options)) as session:
        return report_on(Sides(partial(recorded, script_a), partial(recorded, script_b)), session)
