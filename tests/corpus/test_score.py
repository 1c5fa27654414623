"""The verdicts on the corpus, held to what the manual says of them."""

import importlib
from importlib.util import find_spec
from itertools import islice

import pytest

pytest.importorskip("torch")

from corpus import MODULES
from corpus.trial import counts, outcomes

# Of each module, every nth trial is run, since only the benchmark has time for all. After n come
# the least numbers of correct kernels that pass, of faulty ones that fail, and of causes named.
# The last varies a little with the processor, as PyTorch's kernels do.
SCORES = {
    "correct": (1, 255, 0, 0),
    "recorded": (1, 90, 8, 8),
    "faulty": (1, 0, 181, 132),
    "baselines": (1, 18, 36, 18),
    "contractions": (3, 45, 76, 54),
    "models": (13, 33, 24, 22),
}
if not find_spec("jax"):
    # Without JAX's kernels there are fewer trials, and every nth is another one.
    SCORES |= {"contractions": (3, 41, 77, 49), "models": (13, 23, 24, 19)}


@pytest.mark.parametrize("module", [module for module in MODULES if module != "slight"])
def test_no_false_alarm_miss_or_wrong_cause(torch, module):
    stride, correct, faulty, named = SCORES[module]
    trials = importlib.import_module(f"corpus.{module}").trials(seed=0)
    names = outcomes(islice(trials, 0, None, stride))
    assert {
        bad: names[bad] for bad in ("false alarm", "missed", "wrong cause") if bad in names
    } == {}
    found = counts(names)
    assert found["passed"] >= correct
    assert found["named"] + found["unnamed"] + found["caught"] >= faulty
    assert found["named"] >= named


def passes_assert_close(torch, trial):
    want = trial.reference.to(trial.got.dtype)
    try:
        torch.testing.assert_close(trial.got, want, equal_nan=True)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("seed", [0, 1])
def test_what_only_assert_close_rejects_is_a_correct_kernels(torch, seed):
    from corpus import slight

    trials = list(slight.trials(seed))[seed::2]
    passed = [trial for trial in trials if trial.report().passed]
    disputed = [trial for trial in passed if not passes_assert_close(torch, trial)]
    assert [trial.name for trial in disputed if not trial.is_correct] == []
    assert [trial.name for trial in trials if trial.is_correct] == [t.name for t in passed]
    assert len(trials) > 400 and len(disputed) > 3
