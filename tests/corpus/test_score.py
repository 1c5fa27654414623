"""The verdicts on the corpus, held to what the manual says of them."""

import importlib
from itertools import islice

import pytest

pytest.importorskip("torch")

from corpus import MODULES
from corpus.trial import outcomes


@pytest.mark.parametrize("module", MODULES)
def test_no_false_alarm_miss_or_wrong_cause(torch, module):
    trials = importlib.import_module(f"corpus.{module}").trials(seed=0)
    # These take long, so the benchmark alone runs them all.
    names = outcomes(islice(trials, 0, None, {"models": 13, "contractions": 3}.get(module, 1)))
    assert {
        bad: names[bad] for bad in ("false alarm", "missed", "wrong cause") if bad in names
    } == {}
    assert len(names.get("named", [])) >= 9 * len(names.get("unnamed", []))
