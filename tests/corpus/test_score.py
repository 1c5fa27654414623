"""The verdicts on the corpus, held to what the manual says of them."""

import importlib

import pytest

pytest.importorskip("torch")

from corpus import MODULES
from corpus.trial import outcomes


@pytest.mark.parametrize("module", MODULES)
def test_no_false_alarm_miss_or_wrong_cause(torch, module):
    names = outcomes(importlib.import_module(f"corpus.{module}").trials(seed=0))
    assert {
        bad: names[bad] for bad in ("false alarm", "missed", "wrong cause") if bad in names
    } == {}
    assert len(names.get("named", [])) >= 9 * len(names.get("unnamed", []))
