"""Problems that people reported in public trackers, rebuilt on small inputs."""

import numpy as np
import pytest
from support import EXAMPLES, normal

from bf16cli.commands.scan.api import cast


@pytest.mark.parametrize(
    ("command", "answers"),
    [
        ("encode 1003 --table", ["0x447B = 1004.0", "1000 and 1004"]),
        ("encode 0.999 --table", ["= 1.0", "truncated it is 0.99609375"]),
        ("encode --from-bits f32 0x7F800100 0x7FFFC000 0x7F7FC000", ["0x7FC0 0x7FC0 0x7F80"]),
        ("round 2.0078125001", ["once, it is 0x4001 (2.015625)", "it is 0x4000 (2)"]),
        ("encode 3e-39 --table", ["0x0021", "subnormal"]),
        ("encode 3e-39 --ftz", ["0x0000"]),
        ("op add 4096 15", ["bf16 4096", "the spacing is 32"]),
        ("eval 'w*f32(0.99997)' w=all:1e-30:1e30", ["no value changes"]),
        (f"scan '{EXAMPLES}/acts.safetensors' --dtype f16", ["2 overflow, 1 becomes zero"]),
        (
            f"op log_softmax '{EXAMPLES}/row.npy'",
            ["-0.474077 -0.474609375", "-0.4765625", "(PyTorch)"],
        ),
        (
            "eval 'sigmoid(x)*(1-sigmoid(x))' x=7",
            ["0.000910221 stepwise 0 ", "1 - sigmoid(x) cancels"],
        ),
        ("eval 'a*b + c' a=1.0625 b=1.0625 c=-1.125", ["stepwise 0 ", "fused 0.00390625"]),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_the_screen_makes_the_answer_plain(bf16, command, answers):
    screen = bf16(command).words
    assert [answer for answer in answers if answer not in screen] == []


def test_positions_collide(bf16):
    assert (
        "Only 769 distinct values are left"
        in bf16("scan -", stdin="\n".join(map(str, range(4096)))).words
    )


def test_a_sum_stops_growing(bf16):
    screen = bf16("op sum -", stdin="0.25\n" * 3000).words
    assert "f32 reference 750 f32 accumulator 752 +0.267% bf16 accumulator 64" in screen


def test_a_softmax_row_does_not_add_up(bf16):
    words = "op softmax --accumulate bf16", np.zeros(1000)
    assert set(bf16.results(*words)) == {1 / 256}
    assert "adds up to 3.906" in bf16(*words).words


def test_a_cast_is_one_step_off_half_the_time(bf16):
    report = bf16.json("compare", EXAMPLES / "cast_out.npy", EXAMPLES / "cast_in.npy", status=1)
    assert (report["verdict"], report["cause"]["id"], report["cause"]["explained"]) == (
        "fail",
        "truncation",
        1,
    )


def test_where_a_gelu_kernel_is_wrong(bf16):
    report = bf16.json("check gelu", EXAMPLES / "gelu_in.npy", "--got", EXAMPLES / "gelu_out.npy")
    assert report["verdict"] == "usual"
    (region,) = report["regions"]
    assert (report["count"], region["count"], region["high"]) == (449, 170, -4.40625)
    assert region["max_abs_error"] < 1e-6


def test_a_matmul_test_that_cannot_pass(bf16):
    reference = EXAMPLES / "mm_ref.npy"
    assert bf16.json("compare", EXAMPLES / "mm_out.npy", reference)["verdict"] == "close"
    gate = bf16.json("compare", EXAMPLES / "mm_out.npy", reference, "--atol 0.01", status=1)["gate"]
    assert (gate["failures"], gate["floor_failures"]) == (2853, 2853)
    split = bf16.json("compare", EXAMPLES / "mm_splitk.npy", reference, "--strict", status=1)
    assert split["floor_ratio"] == pytest.approx(1.41, abs=0.005)


def test_greedy_decoding_that_changes_with_the_batch_size(bf16):
    pair = [EXAMPLES / f"logits_batch{size}.safetensors" for size in (8, 1)]
    logits = bf16.json("compare", *pair, "--logits")["logits"]
    assert [logits[key] for key in ("rows", "top1_flips", "flips_at_ties", "ties")] == [64, 1, 1, 9]


def test_the_mean_of_a_large_f16_image(bf16):
    image = np.random.default_rng(0).uniform(size=147_456).astype(np.float16)
    cause = bf16.json("check mean", image, "--got nan --dtype f16", status=1)["cause"]
    assert cause["id"] == "overflow"
    assert "sum and the count both pass 65504" in cause["message"]


def test_an_rms_norm_that_takes_the_epsilon_of_its_format(bf16):
    x = cast(normal((4, 64), scale=0.05))
    got = cast(x / np.sqrt(np.square(x).mean(1, keepdims=True) + 2.0**-7))
    cause = bf16.json("check rms_norm", x, "--got", got, status=1)["cause"]
    assert cause["id"] == "wrong-parameter"
    assert "eps is 0.0078125" in cause["message"]
