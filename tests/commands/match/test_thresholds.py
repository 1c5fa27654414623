"""Each threshold of `match` decides an answer, or how many times the reference is run."""

import math
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from threshold_cases import Case, on_either_side, threshold_tests

from bf16cli import match

torch = pytest.importorskip("torch")
from commands.match.helpers import fused, normal  # noqa: E402
from corpus.matching import layers  # noqa: E402
from corpus.matching.family import cases_of  # noqa: E402

from bf16cli.commands.match import cause, patterns, rule, thresholds  # noqa: E402
from bf16cli.commands.match.alterations import numbers, sums  # noqa: E402
from bf16cli.commands.match.alterations.base import sites  # noqa: E402
from bf16cli.commands.match.callee import Callee  # noqa: E402
from bf16cli.commands.match.errors import Errors  # noqa: E402
from bf16cli.commands.match.expectation import Expectation  # noqa: E402
from bf16cli.commands.match.search import Fit  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def signs(x):
    return normal(*x.shape, dtype=F32, seed=9).sign()


def swish(x):
    return x * torch.sigmoid(x * 1.7)


def exp(x):
    return x.exp()


def errors_of(reference, x):
    """Those of the exact result, with its noise measured."""
    expectation = Expectation(Callee(reference, "reference"), {"x": x})
    ((key, exact),) = expectation.exact.items()
    for _ in range(thresholds.F32_RUNS):
        expectation.add_f32_run()
    expectation.draw_samples(thresholds.RUNS)
    return Errors(expectation, key, exact.to(expectation.first.tensors[key].dtype), exact)


def in_ulp(measure):
    """The f32 bound or the noise of one f32 product."""
    errors = errors_of(lambda x: x * 1.1, torch.ones(2000))
    return round(float((measure(errors) / errors.ulp).mean()), 1)


def reason_for(make_scores, size):
    """Why errors fail that are so many times the noise."""
    errors = errors_of(swish, normal(64, 256))
    failure = errors.failure(make_scores(errors.sigma) * errors.sigma * size)
    return failure and failure.reason


def first_row(x):
    return (torch.arange(len(x)) == 0)[:, None]


def first_element(x):
    return (torch.arange(x.numel()) == 0).view(x.shape)


def verdict_with_a_tail_of(size):
    x = torch.tensor([0.0, 0, -30])
    return match(lambda x: x.exp() + size * (x < -25), torch.exp, x).verdict


def runs(kernel, reference, x):
    """How often the reference is run, after its exact run."""
    original = Expectation.errors_under
    with mock.patch.object(Expectation, "errors_under", autospec=True, side_effect=original) as run:
        match(kernel, reference, x)
    return run.call_count


def runs_of_the_rule(kernel, reference, x):
    """Of f32 arithmetic, of rounded steps, and loud ones."""
    expectation = Expectation(Callee(reference, "reference"), {"x": x})
    ((key, exact),) = expectation.exact.items()
    results = rule.beyond_f32(expectation, [Errors(expectation, key, kernel(x), exact)])
    rule.beyond_noise(expectation, results)
    return expectation.f32_runs, len(expectation.samples), expectation.loud_runs


def steps(x):
    return (x * 1.0).floor()


def after_loud_runs(reference, x):
    errors = errors_of(reference, x)
    errors.expectation.draw_loud_runs(thresholds.LOUD_RUNS)
    return errors


def may_flip(distance):
    """Whether most values that are this far above a whole number may fall below it."""
    errors = after_loud_runs(steps, torch.full((100,), 1 + distance, dtype=F16))
    return float(errors.usual_bound.median()) > 1


def bound_of_a_flip():
    errors = after_loud_runs(steps, torch.full((100,), 1 + 2**-10, dtype=F16))
    return round(float(errors.usual_bound.median()), 2)


def is_taken_for_a_flip(size):
    """A step of that size, on top of a smooth function."""
    x = torch.full((100,), 1 + 2**-10, dtype=F16)
    return float(after_loud_runs(lambda x: steps(x) * size + x, x).sigma.median()) > size / 2


def has_a_pattern(size, count=512, noise=0.0, reference=swish):
    """A factor on the exact result, beside independent errors of so many times the noise."""
    errors = errors_of(reference, normal(count))
    values = errors.exact * size + noise * errors.sigma * signs(errors.exact)
    result = Errors(errors.expectation, errors.key, values.to(BF16), errors.exact)
    return bool(patterns.hidden_pattern(errors.expectation, [result]))


def scaled_by_its_mean(x):
    return x * x.abs().mean()


def is_shared_rounding(count):
    errors = errors_of(scaled_by_its_mean, normal(count))
    return patterns.has_a_rounded_factor(errors)


def is_excused(reference, kernel):
    errors = errors_of(reference, normal(512))
    x = errors.expectation.inputs["x"]
    result = Errors(errors.expectation, errors.key, fused(kernel)(x), errors.exact)
    return bool(patterns.excuse_rounded_constants(errors.expectation, [result]))


def excuses_a_factor(times):
    """The constant is off by so many times its rounding, which is to 1."""
    return is_excused(lambda x: x.sin() * 1.003, lambda x: x.sin() * (1.003 - 0.003 * times))


def excuses_a_power(power):
    return is_excused(lambda x: (x * 1.003) ** power, lambda x: x**power)


def has_a_line(kernel, reference, x):
    found = match(kernel, reference, x, strict=True).cause
    return bool(found and found.line)


def with_eps(eps):
    return lambda x: x * (x.square() + eps).rsqrt()


def runs_for_eps(eps):
    return runs(fused(with_eps(eps)), with_eps(1e-3), normal(256, dtype=F16) / 8)


def is_named(size, noise, count=512):
    """Whether a factor gets a cause, beside independent errors of so many times the noise."""
    errors = errors_of(torch.exp, normal(count))
    values = errors.exact * size + noise * errors.sigma * normal(count, dtype=F32, seed=9)
    return has_a_line(lambda x: values.to(BF16), exp, normal(count))


def is_named_beside(second_fault):
    def kernel(x):
        return x.exp() * 1.5 * (1 + first_element(x) * second_fault)

    return has_a_line(fused(kernel), exp, normal(512))


def cause_in_the_corpus(family, name):
    case = next(c for c in cases_of(family, BF16, 1, latent=False) if c.name.endswith(name))
    found = match(case.kernel, case.reference, *case.inputs).cause
    return found and (found.id, found.line in case.lines)


def product(count):
    """Of that many factors, in one line."""
    return lambda x: math.prod([x] * count, start=x)


def sites_of(reference):
    return len(list(sites(Expectation(Callee(reference, "reference"), {"x": normal(4)}).ops)))


def alterations_of(kind, reference, x):
    return len(list(kind(Expectation(Callee(reference, "reference"), {"x": x}).ops)))


def many_constants(x):
    for number in range(26):
        x = x + (number + 0.5) / 1024
    return x


def runs_of_a_search(**moved):
    with mock.patch.multiple(thresholds, MAX_REFINED=0, **moved):
        return runs(lambda x: x.flip(0) * 2, many_constants, normal(16))


def runs_of_a_pass():
    return runs(many_constants, many_constants, normal(40_000))


def runs_for_f32(error):
    return runs_of_the_rule(lambda x: x.exp() * (1 + error), exp, normal(2560, dtype=F32))[0]


def runs_for_a_pass(count):
    return runs_of_the_rule(swish, swish, normal(count))[1]


def runs_for_a_wrong_step():
    return runs_of_the_rule(lambda x: steps(x) + 1, steps, normal(64))[2]


def constants_with(mask):
    return alterations_of(numbers.constants, lambda x: x.masked_fill(x > 0, mask), normal(4))


def accumulators_of(count):
    return alterations_of(partial(sums.narrow_accumulators, narrow=BF16), torch.sum, normal(count))


def is_weak(offset):
    def reference(x):
        return (x + offset) - offset

    return any(each.id == "weak-test" for each in match(reference, reference, normal(256)).findings)


def passes_the_sweep(size):
    """The kernel is off only on tiny inputs."""

    def kernel(x):
        off = 1 + signs(x) * size * (x.abs().max() < 1e-3)
        return (swish(x.float()) * off).to(x.dtype)

    return match(kernel, swish, normal(16, 64), sweep=True).passed


def is_as_good(cost, squares, before=0):
    """As a fit that leaves 100 of each in 1,000 elements, whose cost was `before`."""
    alteration = SimpleNamespace(rank=0)
    search = SimpleNamespace(cost=before, errors=[torch.ones(1000)])
    return (
        len(cause._best([Fit(alteration, 0, 100, 100), Fit(alteration, 0, cost, squares)], search))
        == 2
    )


def passes_any_index(ties):
    x = (torch.arange(8) < ties).to(BF16)[None]
    return match(lambda x: x.argmin(-1) + 1, lambda x: x.argmax(-1) + 1, x).passed


SPREAD, BIAS, DISTANCE = "spread", "bias", "distance"
ONE_ELEMENT, ONE_ROW = partial(reason_for, first_element), partial(reason_for, first_row)
BOTH_WAYS, ONE_WAY = partial(reason_for, signs), partial(reason_for, torch.ones_like)
IN_NOISE = partial(has_a_pattern, noise=1)
WITHOUT_NOISE = partial(has_a_pattern, 1.0015)

CASES = [
    Case("CLOSE_F32_GAIN", partial(in_ulp, Errors.f32_bound), 4.0, (1.5, 4)),
    Case("F32_RUNS", partial(runs_for_f32, 1e-5), 8, (6, 10)),
    Case("TIMES_THE_F32_ERROR", partial(in_ulp, Errors.f32_bound), 4.0, (3, 5)),
    on_either_side("FAR_BEYOND_F32", runs_for_f32, {2e-5: 8, 4e-5: 1}, (32, 128)),
    on_either_side(
        "FLOOR", verdict_with_a_tail_of, {7e-7: "close", 1.3e-6: "usual"}, (2**-21, 2**-19)
    ),
    on_either_side(
        "USUAL_FLOOR_GAIN", verdict_with_a_tail_of, {1.8e-5: "usual", 3e-5: "fail"}, (2, 8)
    ),
    Case("USUAL_F32_GAIN", partial(in_ulp, lambda errors: errors.sigma), 3.8, (12, 20)),
    Case("RUNS", partial(runs_for_a_pass, 256), 16, (12, 20)),
    on_either_side("LARGE", runs_for_a_pass, {2**18 - 1: 16, 2**18: 8}, (2**17, 2**19)),
    Case("FEWER_RUNS", partial(runs_for_a_pass, 2**18), 8, (6, 10)),
    on_either_side("CHANCE", ONE_ELEMENT, {9: None, 10: DISTANCE}, (1 / 100, 1 / 3000)),
    on_either_side(
        "MIN_GROUP",
        lambda n: has_a_line(fused(with_eps(1e-2)), with_eps(1e-3), normal(n, dtype=F16) / 8),
        {7: False, 8: True},
        (7, 9),
    ),
    on_either_side("MAX_RMS", BOTH_WAYS, {1.5: None, 1.6: SPREAD}, (1.3, 1.7)),
    on_either_side("MAX_BIAS", ONE_WAY, {0.17: None, 0.2: BIAS}, (0.05, 0.15)),
    on_either_side("MAX_BIAS_OF_A_SLICE", ONE_ROW, {1.2: None, 1.4: BIAS}, (0.7, 1.3)),
    on_either_side("LOUD_GAIN", may_flip, {2**-10: True, 2**-9: False}, (3, 8)),
    Case("LOUD_RUNS", runs_for_a_wrong_step, 32, (6, 10)),
    Case("MAX_LOUD_RUNS", runs_for_a_wrong_step, 32, (16, 64)),
    Case("TIMES_THE_LOUD_ERROR", bound_of_a_flip, 1.25, (1, 1.5)),
    on_either_side("JUMP_RATIO", is_taken_for_a_flip, {0.004: False, 0.006: True}, (10, 40)),
    on_either_side("MAX_TIED_CHOICES", passes_any_index, {5: False, 6: True}, (4, 6)),
    on_either_side("PATTERN_DEVIATIONS", IN_NOISE, {1.0007: False, 1.001: True}, (6, 11)),
    on_either_side("SHARED_ROUNDING", is_shared_rounding, {8: False, 16: True}, (1.5, 3)),
    on_either_side("MIN_EXPLAINED", WITHOUT_NOISE, {96: False, 128: True}, (10, 40)),
    Case("MAX_LEFT_BEYOND_F32", partial(has_a_pattern, 1.001, noise=0.1), False, (0.2,)),
    on_either_side("FIT_SLACK", WITHOUT_NOISE, {96: False, 128: True}, (0.05, 0.2)),
    on_either_side("ROUNDED_CONSTANT_FIT", excuses_a_factor, {0.7: False, 0.8: True}, (0.1, 0.4)),
    on_either_side("MAX_ROUNDED_CONSTANT_ULP", excuses_a_power, {4: True, 5: False}, (1.5, 3)),
    Case("WORK_FOR_A_PASS", runs_of_a_pass, 36, (2e7, 4e7)),
    on_either_side("WEAK", is_weak, {16: False, 24: True}, (1 / 32, 1 / 8)),
    on_either_side("SWEEP_MARGIN", passes_the_sweep, {0.01: True, 0.014: False}, (1.5, 3)),
    Case("WORK_FOR_A_STAGE", runs_of_a_search, 342, (1e8,)),
    Case("MIN_TRIED", partial(runs_of_a_search, WORK_FOR_A_STAGE=0), 54, (20, 26)),
    on_either_side("SMALLEST_MASK", constants_with, {-1e8: 1, -1e9: 0}, (1e8, 1e10)),
    on_either_side(
        "MAX_REPEATS_TRIED_SINGLY", lambda n: sites_of(product(n)), {3: 4, 4: 1}, (2, 4)
    ),
    on_either_side("MAX_REPLAYED_ADDITIONS", accumulators_of, {1024: 12, 1025: 10}, (512, 2048)),
    Case("COST_UNIT", partial(is_named, 1.002, 1.2), False, (1,)),
    Case("MAX_REFINED", partial(runs_for_eps, 1e-2), 61, (2, 4)),
    Case("NEWTON_STEPS", partial(runs_for_eps, 1), 81, (4, 6)),
    Case(
        "MAX_VERIFIED",
        partial(cause_in_the_corpus, layers.LoraLinear, "fused/half gradient"),
        ("scale-factor", True),
        (2,),
    ),
    on_either_side(
        "MAX_COST_LEFT", partial(is_named, noise=1.2), {1.002: False, 1.003: True}, (0.5, 0.9)
    ),
    on_either_side(
        "MAX_COST_LEFT_WITHIN_NOISE", partial(is_named, 1.0005), {0: True, 0.1: False}, (0, 0.7)
    ),
    on_either_side("MAX_SQUARES_LEFT", is_named_beside, {0.4: True, 0.5: False}, (0.001, 0.01)),
    on_either_side(
        "EQUAL_COST", partial(is_as_good, squares=100), {101: True, 103: False}, (0.005, 0.04)
    ),
    on_either_side(
        "EQUAL_SHARE",
        partial(is_as_good, squares=100, before=1e5),
        {190: True, 220: False},
        (0.0005, 0.002),
    ),
    on_either_side("EQUAL_SQUARES", partial(is_as_good, 100), {109: True, 111: False}, (50, 200)),
]

test_each_threshold_moves_an_answer, test_none_is_missing = threshold_tests(thresholds, CASES)
