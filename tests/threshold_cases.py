"""Holds each threshold of a `thresholds.py` to a case whose answer changes if it moves."""

from collections.abc import Callable
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Case:
    # The threshold's name.
    name: str
    # Runs the product, and returns the fields that the threshold decides.
    answer: Callable[[], object]
    expected: object
    # Other values of the threshold, near its own and on both sides. Each changes the answer.
    moved: tuple


def on_either_side(name, answer, expected, moved):
    """A case from inputs just under and just over the threshold, with their `expected` answers."""
    return Case(name, lambda: {given: answer(given) for given in expected}, expected, moved)


def threshold_tests(thresholds, cases):
    """Two tests to assign in a test module: one of each case, and one that none is missing."""

    @pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
    def test_the_answer_depends_on_the_threshold(case, monkeypatch):
        assert case.answer() == case.expected
        assert case.moved
        for value in case.moved:
            monkeypatch.setattr(thresholds, case.name, value)
            assert case.answer() != case.expected, f"{case.name} = {value} changes nothing"

    def test_every_threshold_has_a_case():
        assert {case.name for case in cases} == set(thresholds.__annotations__)

    return test_the_answer_depends_on_the_threshold, test_every_threshold_has_a_case
