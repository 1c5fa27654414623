"""A call leaves the settings of its process as they are, even while it runs."""

import os
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
from support import normal

import bf16cli


def settings():
    return (
        id(warnings.filters),
        list(warnings.filters),
        dict(os.environ),
        np.get_printoptions(),
        sys.getrecursionlimit(),
    )


def changes_during(call):
    """What another thread could see, looked at whenever a function of the package returns."""
    before, changed = settings(), []

    def watch(frame, event, argument):
        caller = frame.f_back.f_globals.get("__name__", "") if frame.f_back else ""
        if event == "return" and caller.startswith("bf16cli") and settings() != before:
            changed.append(caller)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return changed


@pytest.mark.parametrize("suffix", [".npy", ".pt"])
def test_reading_changes_no_setting(tmp_path, suffix):
    path = tmp_path / f"x{suffix}"
    if suffix == ".pt":
        torch = pytest.importorskip("torch")
        torch.save(torch.ones(4), path)
    else:
        np.save(path, normal(4))
    # Libraries add filters of their own as they load.
    bf16cli.scan(path)
    assert not changes_during(lambda: bf16cli.scan(path))


def test_a_formula_changes_no_setting():
    bf16cli.evaluate("x + 1", {"x": 1.0})
    assert not changes_during(lambda: bf16cli.evaluate("x + 1.0625", {"x": 1.0}))


def test_a_first_plot_and_a_first_screen_keep_the_random_state(tmp_path):
    pytest.importorskip("matplotlib")
    script = (
        "import random, bf16cli; state = random.getstate();"
        "repr(bf16cli.op('gelu', [1.5], plot='p.svg')); assert random.getstate() == state"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_showing_a_report_undoes_no_draw_of_another_thread(monkeypatch):
    report = bf16cli.scan([1.5])
    repr(report)
    monkeypatch.delattr(random, "setstate")
    repr(report)
