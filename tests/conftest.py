import io
import json
import shlex
import sys
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from bf16cli.cli.app import run

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def words(self):
        """The output with its line breaks undone."""
        return " ".join(self.out.split())


def _no_constants(name):
    raise AssertionError(f"{name} is not strict JSON")


class Tool:
    """Runs bf16 in this process. A string is split as a shell would; an array becomes a file."""

    def __init__(self, folder, capture, monkeypatch):
        self._folder, self._capture, self._monkeypatch = folder, capture, monkeypatch
        self._numbers = count()

    def _words(self, part):
        if isinstance(part, np.ndarray):
            path = self._folder / f"array{next(self._numbers)}.npy"
            np.save(path, part)
            return [str(path)]
        return (
            shlex.split(part)
            if isinstance(part, str)
            else part
            if isinstance(part, list)
            else [str(part)]
        )

    def __call__(self, *parts, stdin=b""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        self._monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)))
        )
        self._capture.readouterr()
        status = run([word for part in parts for word in self._words(part)])
        out, err = self._capture.readouterr()
        return Ran(status, out, err)

    def json(self, *parts, stdin=b"", status=0):
        ran = self(*parts, "--json", stdin=stdin)
        assert status is None or ran.status == status, ran.err or ran.out
        return json.loads(ran.out, parse_constant=_no_constants)

    def results(self, *parts):
        """What `op` or `eval` computes, element by element."""
        path = self._folder / "results.npy"
        ran = self(*parts, "--json --force --out", path)
        assert ran.status == 0, ran.err
        return np.load(path)

    def error(self, *parts, stdin=b""):
        ran = self(*parts, stdin=stdin)
        assert ran.status == 2, ran.out
        return ran.err


@pytest.fixture
def bf16(tmp_path, capsys, monkeypatch):
    # A crash must fail the test, and not pass for a refusal.
    monkeypatch.setenv("BF16_DEBUG", "1")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)
    return Tool(tmp_path, capsys, monkeypatch)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module
