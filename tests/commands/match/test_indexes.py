"""How `match` judges indexes, which may flip or tie."""

from functools import partial

import pytest

from bf16cli import match

torch = pytest.importorskip("torch")
from commands.match.helpers import ids, normal  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def test_indexes_may_flip_only_between_near_values():
    def reference(x, w):
        return (x @ w).argmax(-1)

    x, w = normal(400, 16), normal(16, 64, seed=1)
    assert match(reference, reference, x, w).verdict == "usual"
    assert not match(lambda x, w: (x @ w)[:, :-1].argmax(-1), reference, x, w).passed


def test_an_index_must_be_one_of_those_that_tie_and_may_not_repeat():
    def reference(x):
        return x.topk(2).indices

    x = torch.tensor([[3.0, 0, -9, 0, 3]] * 4, dtype=torch.bfloat16)
    passing = [
        match(lambda x, row=row: torch.tensor([row] * 4), reference, x, strict=True).passed
        for row in ([0, 4], [4, 0], [0, 2], [0, 0])
    ]
    assert passing == [True, True, False, False]


def test_among_many_ties_an_index_must_point_at_one_of_them():
    x = normal(4, 128)
    x[0, :64] = 9

    def kernel(index, x):
        return torch.cat([torch.tensor([index]), x[1:].argmax(-1)])

    reports = [match(partial(kernel, i), lambda x: x.argmax(-1), x) for i in (63, 64, -5, 999)]
    assert [report.passed for report in reports] == [True, False, False, False]
    unknown = match(lambda x: kernel(64, x) + 1, lambda x: x.argmax(-1) + 1, x)
    assert ids(unknown) == ["weak-test"]


@pytest.mark.parametrize("arranged", [torch.flatten, torch.t])
def test_a_repeated_index_fails_in_any_arrangement(arranged):
    x = normal(16, 8)
    x[5, :2] = 9
    twice = x.topk(2).indices
    twice[5] = 0
    assert not match(lambda x: arranged(twice), lambda x: arranged(x.topk(2).indices), x).passed


def test_integers_may_be_sorted_in_any_order_unless_it_must_be_stable():
    def last_first(x):
        return len(x) - 1 - x.flip(0).argsort(stable=True)

    experts = torch.arange(48) % 4
    assert match(last_first, lambda x: x.argsort(), experts, strict=True).passed
    assert not match(last_first, lambda x: x.argsort(stable=True), experts).passed
