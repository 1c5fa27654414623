"""No pass and no error figure may leave an element out."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import DTYPES, cast, finding_ids, normal


@pytest.mark.parametrize(
    "words",
    [
        "softmax 0,-inf --got 1,nan",
        "log_softmax 0,-inf --got 0,0",
        "relu nan,1 --got 0,1",
        "relu inf,1 --got 0,1",
        "relu -inf,1 --got 5,1",
        "add inf,1 1 --got 2,2",
        "tanh 1,inf --got 0.76171875,nan",
        "exp 1,1e6 --dtype f16 --got 2.71875,0",
    ],
)
def test_a_wrong_result_of_a_non_finite_input_fails(bf16, words):
    assert bf16.json("check", words, status=1)["failures"] == 1


@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("visible", [1, 3, 40])
def test_a_mask_forgives_nothing_beside_it(bf16, mask, visible):
    reference = normal((4, 64)).astype(np.float64)
    reference[:, visible:] += mask
    got = cast(reference)
    assert bf16("compare", got, reference).status == 0
    got[2, 0] = cast(got[2, 0] + 0.25)
    assert bf16.json("compare", got, reference, status=1)["worst"][0]["index"] == [2, 0]


@pytest.mark.parametrize(
    "words", ["op gelu nan,nan --max-ulp 1", "op log -1 --rtol 1", "compare nan,nan nan,nan"]
)
def test_a_tolerance_on_nothing_but_nan_is_refused(bf16, words):
    assert "nothing to" in bf16.error(words)


@pytest.mark.parametrize("large", [100, 300, 1e30])
def test_an_overflow_is_an_infinite_error(bf16, large):
    x = np.array([large] * 20 + [1], np.float32)
    report = bf16.json("op exp", x)
    assert (report["rel_error"]["l2"], report["new_inf"]) == ("inf", 20)
    assert finding_ids(report) == ["overflow"]
    assert "relative L2 error inf" in bf16("op exp", x).words


def test_a_pole_is_no_overflow(bf16):
    report = bf16.json("op log 0,2")
    assert (report["nonfinite_mismatches"], report["findings"]) == (0, [])


@pytest.mark.parametrize("words", ["exp -200,-300", "square 1e-30,1e-35"])
def test_a_result_below_even_f32_is_all_error(bf16, words):
    report = bf16.json("op", words)
    assert (report["rel_error"]["l2"], finding_ids(report)) == (1, ["underflow"])


@pytest.mark.parametrize("size", [1e-50, 1e-200, 1e-320])
def test_values_that_all_become_zero_are_all_error(bf16, size):
    tiny = np.array([size, 3 * size])
    assert bf16.json("scan", tiny)["total"]["rel_l2"] == 1
    assert bf16.json("compare 0,0", tiny)["rel_error"]["l2"] == 1


def test_scan_names_the_error_of_the_rest_as_that(bf16):
    total = bf16.json("scan 1e5,3.14 --dtype f16")["total"]
    assert total["rel_l2"] == "inf"
    assert total["rel_l2_finite"] == pytest.approx(3.140625 / 3.14 - 1)
    assert "error is inf (0.000199 in the rest)" in bf16("scan 1e5,3.14 --dtype f16").words


def test_compare_keeps_a_reference_that_the_format_cannot_hold(bf16):
    report = bf16.json("compare inf,1 90000,1 --dtype f16")
    assert (report["verdict"], finding_ids(report)) == ("exact", ["overflow"])
    (worst, _) = bf16.json("compare 65504,1 90000,1 --dtype f16", status=1)["worst"] + [None]
    assert (worst["reference"], worst["abs_error"]) == (90000, "inf")


def test_a_tolerance_covers_the_wide_tensors_of_a_checkpoint(bf16):
    reference = {"w": normal(100), "norm": normal(100, 1)}
    save_file(reference, "reference.safetensors")
    noise = normal(100, 2, 1e-3) * reference["norm"]
    got = {"w": reference["w"].astype(DTYPES["bf16"]), "norm": reference["norm"] + noise}
    save_file(got, "got.safetensors")
    command = "compare got.safetensors reference.safetensors"
    assert [bf16(command, limit).status for limit in ("", "--rtol 0.01", "--rtol 0")] == [1, 0, 1]
    got["norm"][7] += 1
    save_file(got, "got.safetensors")
    assert "1 of 200 fails" in bf16(command, "--rtol 0.01").words


@pytest.mark.parametrize("shape", [(3, 1), (3,), (1, 3), (2, 1, 1), (2, 1, 3), (3, 3), (1, 3, 1)])
@pytest.mark.parametrize("option", ["weight", "pos_weight"])
def test_a_weight_is_broadcast_as_in_pytorch(bf16, torch, shape, option):
    x, w = cast(normal((2, 3, 3))), cast(np.abs(normal(shape, 1)))
    narrow = [torch.from_numpy(values).bfloat16() for values in (x, np.ones_like(x), w)]
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    expected = loss(*narrow[:2], reduction="none", **{option: narrow[2]}).float().numpy()
    flag = "--" + option.replace("_", "-")
    np.testing.assert_array_equal(bf16.results("op bce_with_logits", x, "1", flag, w), expected)


def test_a_weight_that_pytorch_would_refuse_is_refused(bf16):
    for shape in ((2,), (3, 1), (2, 2, 3)):
        assert "broadcast as in PyTorch" in bf16.error(
            "op bce", np.ones((2, 3)), "1 --weight", np.ones(shape)
        )


def test_an_accurate_form_takes_its_parameters_as_given(bf16):
    assert bf16.json("check hardswish -1.5 --backward --got 0")["verdict"] == "exact"
    assert bf16.json("check hardsigmoid -2.5 --alpha 0.2 --got 0")["verdict"] == "exact"


def test_log_softmax_along_another_axis_is_rounded_once_as_in_pytorch(bf16, torch):
    x = cast(normal((64, 64), scale=4))
    for axis in (0, 1):
        expected = torch.from_numpy(x).bfloat16().log_softmax(axis).float().numpy()
        assert (
            np.mean(bf16.results("op log_softmax --compute stepwise --axis", axis, x) == expected)
            > 0.999
        )


def test_a_signalling_nan_to_the_power_zero_is_nan(bf16):
    results = bf16.results("op pow 7F81,7FC0,4000@bf16 0")
    np.testing.assert_array_equal(results, [np.nan, 1, 1])


def test_an_epsilon_that_underflows_is_not_blamed_on_large_data(bf16):
    report = bf16.json("eval 'm/(sqrt(v) + 1e-8)' m=1e-4 v=1e-9 --dtype f16")
    assert finding_ids(report) == ["infinity", "underflow"]


def test_a_reference_that_overflows_is_not_called_exact(bf16):
    words = "eval 'log(exp(x) + exp(y))' x=1000 y=999"
    report = bf16.json(words)
    assert finding_ids(report) == ["f64-overflow", "overflow"]
    assert report["nonfinite_mismatches"] == 1
    assert "stepwise inf as the reference" in bf16(words).words
