"""The verdicts on the corpus, held to what the manual says of them."""

import importlib
from itertools import islice

import pytest

pytest.importorskip("torch")

from corpus import MODULES
from corpus.trial import outcomes


@pytest.mark.parametrize("module", [module for module in MODULES if module != "slight"])
def test_no_false_alarm_miss_or_wrong_cause(torch, module):
    trials = importlib.import_module(f"corpus.{module}").trials(seed=0)
    # These take long, so the benchmark alone runs them all.
    names = outcomes(islice(trials, 0, None, {"models": 13, "contractions": 3}.get(module, 1)))
    assert {
        bad: names[bad] for bad in ("false alarm", "missed", "wrong cause") if bad in names
    } == {}
    assert len(names.get("named", [])) >= 9 * len(names.get("unnamed", []))


def passes_assert_close(torch, trial):
    want = trial.reference.to(trial.got.dtype)
    try:
        torch.testing.assert_close(trial.got, want, equal_nan=True)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("seed", [0, 1])
def test_what_only_assert_close_rejects_is_a_sound_kernels(torch, seed):
    from corpus import slight

    trials = list(slight.trials(seed))[seed::2]
    passed = [trial for trial in trials if trial.report().passed]
    disputed = [trial for trial in passed if not passes_assert_close(torch, trial)]
    assert [trial.name for trial in disputed if not trial.is_sound] == []
    assert [trial.name for trial in trials if trial.is_sound] == [t.name for t in passed]
    assert len(trials) > 400 and len(disputed) > 3
