"""The thresholds that decide what a shadow is."""

import pytest
from threshold_cases import Case, threshold_tests

torch = pytest.importorskip("torch")
from bf16cli.dispatch import thresholds  # noqa: E402
from bf16cli.dispatch.shadow_run import run_with_shadows  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")


def shadow_after_clamp(bound):
    x = torch.tensor(40_000, dtype=torch.float16)
    return run_with_shadows(lambda x: (x * 2).clamp(-bound, bound), (x,)).shadows["output"].item()


def is_taken_for_a_cast(change_bits):
    """The shadow of a cast is its argument."""
    x = torch.linspace(1, 2, 256)
    result = run_with_shadows(lambda x: change_bits(x.view(torch.int32)).view(torch.float32), (x,))
    return torch.equal(result.shadows["output"], x)


CASES = [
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
