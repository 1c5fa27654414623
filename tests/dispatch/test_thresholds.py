"""The thresholds that decide what a shadow is."""

import pytest
from threshold_cases import Case, on_either_side, threshold_tests

torch = pytest.importorskip("torch")
from bf16cli.dispatch import thresholds  # noqa: E402
from bf16cli.dispatch.noise_source import NoiseSource  # noqa: E402
from bf16cli.dispatch.noisy_run import NoisyRun, RoundingModel  # noqa: E402
from bf16cli.dispatch.shadow_run import run_with_shadows  # noqa: E402
from bf16cli.dispatch.surveyed_run import SurveyedRun  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def shadow_after_clamp(bound):
    x = torch.tensor(40_000, dtype=torch.float16)
    return run_with_shadows(lambda x: (x * 2).clamp(-bound, bound), (x,)).shadows["output"].item()


def is_taken_for_a_cast(change_bits):
    """The shadow of a cast is its argument."""
    x = torch.linspace(1, 2, 256)
    result = run_with_shadows(lambda x: change_bits(x.view(torch.int32)).view(torch.float32), (x,))
    return torch.equal(result.shadows["output"], x)


def noise_of(function, x, unit):
    """The rms error of one noisy run."""
    run = NoisyRun(RoundingModel(1, rounds_steps=True), NoiseSource(0, 1, False), torch.float64)
    with run:
        result = function(x)
    errors = run.values_of(result) - function(x.double())
    return round(float(errors.square().mean().sqrt()) / unit)


def has_jumps(largest):
    x = torch.tensor([largest], dtype=torch.bfloat16)
    with (run := SurveyedRun()):
        x.sigmoid()
    return run.has_jumps


def filled(shape, value, dtype=torch.bfloat16):
    return torch.full(shape, value, dtype=dtype)


CASES = [
    Case(
        "MAX_SERIAL_TERMS",
        lambda: noise_of(lambda x: x.sum(-1), filled((100, 8192), 1, torch.float32), 2**-10),
        8,
        (2048, 8192),
    ),
    Case(
        "ROUNDINGS_INSIDE_AN_OP",
        lambda: noise_of(lambda x: x.softmax(-1), filled((100, 64), 8), 2**-14),
        7,
        (1.5, 3),
    ),
    Case(
        "APPROXIMATE_TANH_ERROR",
        lambda: noise_of(torch.sigmoid, filled((4000,), -11), 2**-20),
        4,
        (2**-18, 2**-16),
    ),
    on_either_side("STEEP_ARGUMENT", has_jumps, {30: False, 34: True}, (16, 64)),
    Case(
        "NEAR_F16_MAX",
        # T5's guard against overflow, and the clamp before a cast to e5m2.
        lambda: (shadow_after_clamp(64_504), shadow_after_clamp(57_344)),
        (80_000, 57_344),
        (57_000, 65_000),
    ),
    Case(
        "MAX_BIT_CAST_ERROR",
        # Keeping one mantissa bit, and keeping none, which computes a scale.
        lambda: [is_taken_for_a_cast(lambda bits, n=n: bits >> n << n) for n in (22, 23)],
        [True, False],
        (0.15, 0.4),
    ),
]

test_each_threshold_moves_an_answer, test_none_is_missing = threshold_tests(thresholds, CASES)
