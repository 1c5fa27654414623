import tracemalloc

import numpy as np
import pytest
from scipy import special
from support import EXAMPLES, cast, finding_ids, normal

import bf16cli
from bf16cli.tensors.tensor import CHUNK

LOGITS, CLASSES = normal((6, 5), 1, 2), np.array([0, 4, 2, 2, 1, 3])


def losses(x, classes):
    return -np.take_along_axis(special.log_softmax(x.astype(float), -1), classes[..., None], -1)


def test_the_reference_weighs_and_ignores_as_pytorch_documents():
    weight, kept = np.linspace(0.3, 1.7, 5), CLASSES != 2
    each = (losses(LOGITS, CLASSES)[:, 0] * weight[CLASSES])[kept]
    for reduction, expected in (
        ("sum", each.sum()),
        ("mean", each.sum() / weight[CLASSES][kept].sum()),
    ):
        report = bf16cli.op(
            "cross_entropy", LOGITS, CLASSES, weight=weight, ignore_index=2, reduction=reduction
        )
        assert report.reduced.reference == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("kind", ["int32", "int64", "list", "typed"])
def test_class_indexes_are_never_rounded(bf16, kind):
    x, classes = np.zeros((2, 152_064), np.float32), np.array([150_001, 257])
    x[[0, 1], classes] = 9, 12
    if kind == "list":
        result = bf16cli.op("cross_entropy", x, classes.tolist()).reduced.result
    else:
        target = "150001,257" if kind == "typed" else classes.astype(kind)
        result = bf16.json("op cross_entropy", x, target)["reduced"]["result"]
    assert result == pytest.approx(losses(x, classes).mean(), abs=0.04)


def test_classes_may_come_last(bf16):
    x, classes = LOGITS.reshape(2, 3, 5), CLASSES.reshape(2, 3)
    assert "add --axis -1" in bf16.error("op cross_entropy", x, classes)
    report = bf16.json("op cross_entropy", x, classes, "--axis -1")
    assert report["reduced"]["reference"] == pytest.approx(losses(x, classes).mean(), rel=1e-6)


def test_a_masked_logit_costs_nothing_and_an_ignored_batch_has_no_gradient(bf16):
    assert bf16.json("op cross_entropy 1,-inf,1 0")["reduced"]["result"] == cast(np.log(2))
    assert not bf16.results("op cross_entropy", LOGITS, "-100 --backward").any()
    assert bf16.json("op cross_entropy", LOGITS, "-100")["reduced"]["result"] == "nan"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["cross_entropy", LOGITS, "0,1,5,1,1,1"], "5 at index [2]"),
        (["cross_entropy", LOGITS, "0,1,1,-1,1,1"], "--ignore-index -1"),
        (["cross_entropy", normal((2, 3, 2)), np.array([[0, 1], [7, 0]])], "7 at index [1,0]"),
        (["cross_entropy", LOGITS, "0,1,0.5,1,1,1"], "whole number"),
        (["cross_entropy", LOGITS, CLASSES.astype(np.float16)], "rounds class indexes"),
        (["cross_entropy", LOGITS, "0,1"], "shape (6"),
        (["cross_entropy", LOGITS, CLASSES, "--weight 1,2"], "5 classes"),
        (["cross_entropy", LOGITS, LOGITS, "--ignore-index 1"], "is for class indexes"),
        (["cross_entropy 1,2 0 --reduction batchmean"], "That is for kl_div"),
        (["cross_entropy 1,2 0 --log-target"], "That is for kl_div"),
        (["kl_div -1,-2 -1,-2"], "--log-target"),
        (["kl_div -1 1 --ignore-index 0"], "That is for cross_entropy"),
        (["softmax 1,2 --causal"], "That is for attention"),
        (["softmax 1,2 --scale 2"], "That is for attention"),
        (["softmax 1,2 --mask 1,0"], "That is for attention"),
        (["dot 1,2 1,2 --transpose-b"], "That is for matmul"),
        (["rms_norm 1,2 --bias 1"], "takes no --bias"),
    ],
)
def test_refusals(bf16, words, cause):
    assert cause in " ".join(bf16.error("op", *words).split())


def test_memory_is_flat_in_the_rows():
    def peak(rows):
        x, classes = np.broadcast_to(normal(16), (rows, 16)), np.broadcast_to(3, rows)
        tracemalloc.start()
        bf16cli.op("cross_entropy", x, classes, threads=1)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(8 * CHUNK) < 1.3 * peak(2 * CHUNK)


def test_a_confident_row_has_no_loss_and_no_gradient_at_its_class(bf16):
    for options in ("", "--backward"):
        assert finding_ids(bf16.json("op cross_entropy 5.625,0 0", options)) == [
            "rounded-normaliser"
        ]
    assert bf16.json("op cross_entropy 5.625,0 0")["reduced"]["result"] == 0
    assert finding_ids(bf16.json("op cross_entropy 5.625,0 0 --compute fused")) == []


def test_the_cascade_is_named_where_it_moves_the_loss(bf16):
    # With every sixteenth row ignored, nothing is ever carried.
    x, classes = np.zeros((2048, 3), np.float32), np.where(np.arange(2048) % 16, 1, -100)
    report = bf16.json("op cross_entropy", x, classes)
    assert (report["reduced"]["result"], finding_ids(report)) == (
        cast(512 / 1920),
        ["narrow-total"],
    )
    assert finding_ids(bf16.json("op cross_entropy", x, classes, "--accumulate f32")) == []


def test_logits_in_place_of_log_probabilities_are_named(bf16):
    assert finding_ids(bf16.json("op kl_div 2,-1 0.5,0.5")) == ["not-log-probabilities"]


def test_kl_of_models_that_agree_is_noisy(bf16):
    log_p, q = (np.load(EXAMPLES / f"kl_{name}.npy") for name in ("log_probs", "probs"))
    report = bf16.json("op kl_div", log_p, q, "--reduction batchmean")
    expected = special.rel_entr(q.astype(float), np.exp(log_p.astype(float))).sum() / len(q)
    assert report["reduced"]["reference"] == pytest.approx(expected, rel=1e-5)
    assert finding_ids(report) == ["close-distributions"]
    assert finding_ids(bf16.json("op kl_div", log_p, q[:, ::-1])) == []


def test_a_kl_gradient_cancels_unless_the_softmax_is_in_f32(bf16):
    inputs = [f"a={EXAMPLES / 'kl_draft.safetensors'}", f"b={EXAMPLES / 'kl_target.safetensors'}"]
    report = bf16.json("eval 'softmax(a) - softmax(b)'", inputs)
    assert 0.08 < report["rel_error"]["l2"] < 0.09
    assert (report["blame"], finding_ids(report)) == ("softmax(a) - softmax(b)", ["cancellation"])
    wide = bf16.json("eval 'f32(softmax(a)) - f32(softmax(b))'", inputs)
    assert wide["rel_error"]["l2"] == pytest.approx(0.0011, abs=5e-5)


def test_log_probabilities_get_an_error_figure_and_a_cause(bf16):
    (finding,) = bf16.json("op log_softmax", EXAMPLES / "row.npy")["findings"]
    assert finding["id"] == "rounded-normaliser"
    # The first entry is -0.4765625 for -0.474077, where the spacing is 2**-9.
    assert "1.27 ULP" in finding["message"]


IMAGE = np.random.default_rng(0).random(147_456, np.float32)
WIDE = normal((4, 256), 2, 300)
TOKENS = [np.tile(np.float32([0, 40]), (2000, 1)), "0"]


@pytest.mark.parametrize(
    ("words", "hits", "what"),
    [
        (["mean", IMAGE], "--compute stepwise", "and the count (147456) pass 65504"),
        (["rms_norm", WIDE], "--accumulate f16", "sum of squares"),
        (["rms_norm", WIDE], "--compute stepwise", "sum of squares"),
        (["layer_norm", WIDE], "--compute stepwise", "sum of squares"),
        (["layer_norm", WIDE / 100 + 300], "--accumulate f16", "The sum ("),
        (["sum 60000,60000,-60000"], "--accumulate f16", "A partial sum"),
        (["cross_entropy", *TOKENS, "--compute fused"], "--compute stepwise", "sum of the losses"),
    ],
)
def test_an_overflow_inside_a_reduction_is_named(bf16, words, hits, what):
    for options, expected in (("", "overflow-risk"), (hits, "overflow")):
        findings = bf16.json("op", *words, "--dtype f16", options)["findings"]
        messages = {finding["id"]: finding["message"] for finding in findings}
        assert what in messages.pop(expected)
        assert messages.keys() <= {"stalled-sum", "input-rounding"}
    assert "overflow-risk" not in finding_ids(bf16.json("op", *words))


def test_a_loss_that_overflows_on_the_way_fails(bf16):
    report = bf16.json("check cross_entropy", *TOKENS, "--got inf --dtype f16", status=1)
    assert report["cause"]["id"] == "overflow"


def test_a_large_error_of_another_cause_is_no_overflow():
    preds = 1 / (1 + np.exp(-normal(100_000, scale=6)))
    report = bf16cli.op("bce", preds, (normal(100_000, 1) > 0).astype(float), dtype="f16")
    assert report.reduced.result > 2 * report.reduced.reference
    first, *_, last = (finding.id for finding in report.findings)
    assert (first, last) == ("saturated-probability", "overflow-risk")
