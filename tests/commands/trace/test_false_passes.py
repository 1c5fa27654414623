"""Whatever a model returns or keeps is examined, or else no `max_error` passes."""

import functools
import itertools
import queue
import time
from collections import deque
from types import SimpleNamespace

import pytest
from support import ids_of

import bf16cli

torch = pytest.importorskip("torch")
from commands.trace import zoo  # noqa: E402

nn = torch.nn
pytestmark = pytest.mark.usefixtures("torch")


def traced(function, **options):
    x = torch.randn(1024, 16, generator=torch.Generator().manual_seed(0))
    report = bf16cli.trace(zoo.Apply(function), x, **options)
    assert max(map(len, str(report).splitlines())) <= 80
    return report


def waves(count, dtype):
    """It is 65% off in bf16, in which the positions collide."""
    return torch.arange(count).to(dtype).sin()[:, None]


@pytest.mark.parametrize("value", [-1e5, 1e5])
def test_an_infinite_logit_fails_however_unlikely_its_class(value):
    report = traced(lambda x: {"logits": x + (torch.arange(16) == 3).to(x) * value}, dtype="f16")
    assert (report.passed, report.not_finite.in_f32_too) == (False, False)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_logit_that_f32_masks_with_its_lowest_number_may_be_infinite(dtype):
    mask = (torch.arange(16) > 12) * torch.finfo(torch.float32).min
    assert traced(lambda x: {"logits": x + mask.to(x)}, dtype=dtype, max_error=1e-3).passed


@pytest.mark.parametrize(
    "fills", [[-1e9], [-1e4], [1e4], [-100], [-3e38], [-1e9, -2e9], [-1e9, -1e4], [-1e9] * 15]
)
@pytest.mark.parametrize("is_added", [False, True])
def test_a_mask_hides_no_error(fills, is_added):
    mask = torch.tensor([0.0] * (16 - len(fills)) + fills)

    def masked(y):
        return y + mask.to(y) if is_added else y.where(mask == 0, mask.to(y))

    report = traced(lambda x: masked(waves(len(x), x.dtype) + x / 100), max_error=0.5)
    assert (report.passed, report.culprit.op) == (False, "to_copy")
    assert [f.count for f in report.findings if f.id == "mask"] == [1024 * len(fills)]
    assert traced(masked, max_error=0.005).passed


@pytest.mark.parametrize("function", [lambda x: x * 1e6, lambda x: (x * 3).exp()])
def test_large_values_are_no_mask(function):
    assert "mask" not in ids_of(traced(function))


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Cyclic:
    def __init__(self, value):
        self.parts = [self, SimpleNamespace(value=value)]


class KeyCache(Cyclic):
    pass


def _distribution(y):
    normal = torch.distributions.Normal(y, 1, validate_args=False)
    return torch.distributions.Independent(normal, 1)


WRAPPERS = [
    lambda y: y.flatten()[-1].item(),
    lambda y: y.tolist(),
    lambda y: y.float().numpy(),
    lambda y: y.float().numpy()[-1, 0],
    lambda y: deque([y]),
    _distribution,
    Slotted,
    Cyclic,
]


@pytest.mark.parametrize("wrap", [*WRAPPERS, KeyCache])
def test_an_inf_is_found_in_anything_that_is_returned(wrap):
    report = traced(lambda x: (x, wrap((x.abs() + 1) * -1e5)), dtype="f16")
    assert (report.passed, report.not_finite.in_f32_too) == (False, False)
    assert traced(lambda x: (x, wrap(x * 3)), dtype="f16", max_error=0.002).passed


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_an_error_is_found_in_anything_that_is_returned(wrap):
    assert not traced(lambda x: (x, wrap(waves(len(x), x.dtype))), max_error=0.1).passed


def test_a_cache_is_named_and_not_measured():
    report = traced(lambda x: {"y": x, "past": KeyCache(x)})
    assert ([out.name for out in report.outputs], report.caches) == (["y"], ["past"])


@pytest.mark.parametrize("wrap", [lambda x: (y for y in x), lambda x: lambda: x])
def test_values_that_are_not_computed_yet_never_pass(wrap):
    report = traced(lambda x: (x * 3, wrap(x)), max_error=1)
    assert (report.passed, ids_of(report)) == (False, ["not-examined"])


@pytest.mark.parametrize("limit", [0.01, "l2=0.01"])
@pytest.mark.parametrize("wrap", [lambda n: n, lambda n: n.numpy(), lambda n: n.tolist()])
def test_integers_that_differ_are_held_to_the_limit(wrap, limit):
    def function(x):
        return x, wrap(torch.arange(len(x)).to(x.dtype).long())

    report = traced(function, max_error=limit)
    found = report.outputs[-1]
    assert (report.passed, found.metric, found.value) == (False, "mismatch", 0.5)
    assert traced(function, dtype="f16", max_error=limit).passed


def _cached_in_a_class(decorate):
    class Base:
        table = decorate(functools.lru_cache(lambda *_: waves(1024, Base.dtype)))

    class Tables(Base):
        pass

    tables = Tables()

    def function(x):
        Base.dtype = x.dtype
        return x / 100 + (tables.table if decorate is property else tables.table())

    return function


def _cached_in_a_closure():
    table = functools.cache(lambda: waves(1024, dtypes[-1]))
    dtypes = []
    return lambda x: dtypes.append(x.dtype) or x / 100 + table()


@pytest.mark.parametrize("decorate", [None, lambda f: f, staticmethod, classmethod, property])
def test_each_run_has_an_lru_cache_of_its_own(decorate):
    function = _cached_in_a_class(decorate) if decorate else _cached_in_a_closure()
    report = traced(function)
    assert (report.error.value > 0.5, ids_of(report)) == (True, ["colliding-integers"])
    # The cache is still empty, and what the next call puts in it does not fool a trace.
    assert function(torch.ones(1024, 16).bfloat16()).dtype == torch.bfloat16
    assert traced(function).error == report.error


def test_a_cache_out_of_reach_never_passes(monkeypatch):
    monkeypatch.setattr(functools, "tables", {}, raising=False)

    def function(x):
        return x / 100 + functools.tables.setdefault(len(x), waves(len(x), x.dtype))

    report = traced(function, max_error=1)
    assert (report.passed, report.is_complete) == (False, False)


def test_counters_are_put_back():
    class Counted:
        calls = 0

    steps, slotted, seen = itertools.count(5, 2), Slotted(0), []
    note = seen.append

    def function(x):
        Counted.calls += 1
        slotted.value += 1
        note(1)
        return x * next(steps)

    assert traced(function, max_error=0.01).passed
    assert (Counted.calls, slotted.value, next(steps), seen) == (0, 0, 5, [])


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (queue.Queue, lambda state: state.put(1)),
        (lambda: queue.SimpleQueue().put, lambda put: put(1)),
        (lambda: (n for n in range(99)), next),
        (lambda: [(itertools.cycle("ab"),)], lambda state: next(state[0][0])),
    ],
)
@pytest.mark.parametrize("is_used", [False, True])
def test_state_that_cannot_be_put_back_never_passes(make, use, is_used):
    state = make()
    report = traced(lambda x: (is_used and use(state), x)[1], max_error=1)
    assert (report.passed, report.is_complete) == (not is_used, not is_used)


def test_a_timing_is_no_error_and_hides_none():
    report = traced(lambda x: (x * 3, time.perf_counter_ns() % 10**6 + 0.5), max_error=0.01)
    assert (report.passed, ids_of(report)) == (True, ["varying-output"])
    assert [out.name for out in report.outputs] == ["output[0]"]
