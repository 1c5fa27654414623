"""A behaviour that is allowed, or that a GPU cannot avoid, is `usual`. A fault beside it fails."""

import numpy as np
import pytest
from hardware import cases, kernels
from hardware import special_functions as sfu
from hardware.cases import ALLOWABLE, UNAVOIDABLE, case_named, stored, with_faults
from hardware.tensor_cores import mma, truncated
from support import cast, finding_ids, normal

from bf16cli import check
from bf16cli.errors import InputError
from bf16cli.testing import assert_correct


def checked(case, values=None, **options):
    return check(case.op, *case.inputs, got=case.stored(values), dtype=case.dtype, **options)


def outcome(report):
    return report.verdict, report.cause and report.cause.id


def advises(report, cause):
    return f'allow="{cause}"' in report.cause.message


@pytest.mark.parametrize("name", UNAVOIDABLE)
def test_what_a_gpu_cannot_avoid_is_usual(name):
    cause, case = case_named(name)
    report = checked(case)
    assert outcome(report) == ("usual", cause)
    assert cause in finding_ids(report.to_dict())


@pytest.mark.parametrize("name", ["Hopper's fp8", "GELU in f16"])
def test_strict_fails_it_unless_it_is_allowed(name):
    cause, case = case_named(name)
    assert checked(case, strict=True).reason == "strict"
    assert checked(case, strict=True, allow=cause).verdict == "usual"


@pytest.mark.parametrize("name", ALLOWABLE)
def test_a_behaviour_fails_until_it_is_allowed(name):
    cause, case = case_named(name)
    report = checked(case)
    assert outcome(report) == ("fail", cause)
    assert advises(report, cause)
    assert outcome(checked(case, allow=cause, strict=True)) == ("usual", cause)


@pytest.mark.parametrize("name", [*UNAVOIDABLE, *ALLOWABLE])
def test_a_fault_beside_the_behaviour_fails(name):
    cause, case = case_named(name)
    allow = cause if name in ALLOWABLE else []
    for fault, values in with_faults(case.result).items():
        report = checked(case, values, allow=allow)
        assert report.verdict == "fail", fault
        assert not advises(report, cause)


@pytest.mark.parametrize(
    "name", ["Hopper's fp8", "7 rounded parts", "rounded scores", "GELU in f16"]
)
def test_a_truncated_output_fails_unless_that_is_allowed_too(name):
    cause, case = case_named(name)
    values = truncated(case.result, {"bf16": 8, "f16": 11}[case.dtype])
    assert outcome(checked(case, values, allow=cause)) == ("fail", "truncation")
    assert checked(case, values, allow=[cause, "truncation"]).verdict == "usual"


@pytest.mark.parametrize(
    ("kernel", "inputs", "allow"),
    [
        (lambda a, b: mma(a, b, "H100", "e4m3"), "e4m3", []),
        (lambda a, b: kernels.split_k(a, b, 4), "bf16", "split-k-rounded"),
    ],
)
def test_a_dropped_term_is_named_beside_the_behaviour(kernel, inputs, allow):
    case = cases.matmul(lambda a, b: kernel(a[:, :-1], b[:-1]), inputs)
    assert outcome(checked(case, allow=allow)) == ("fail", "dropped-k-tail")


@pytest.mark.parametrize(
    ("name", "allow"),
    [
        ("bf16 accumulator", "split-k-rounded"),
        ("f16 accumulator", "split-k-rounded,bf16-accumulator,short-accumulator"),
        ("7 rounded parts", "tf32-inputs,f16-accumulator,truncation,stepwise"),
        ("rounded scores", "bf16-accumulator,cast-inputs"),
        ("CUDA's cumsum", "f16-accumulator,stepwise"),
    ],
)
def test_to_allow_other_causes_changes_nothing(name, allow):
    cause, case = case_named(name)
    assert outcome(checked(case, allow=allow)) == ("fail", cause)


def test_a_kernel_without_the_allowed_behaviour_keeps_its_verdict():
    case = cases.matmul(np.matmul)
    report = checked(case, allow="split-k-rounded,bf16-accumulator,truncation")
    assert report.to_dict() == checked(case).to_dict()


@pytest.mark.parametrize("seed", [None, 1], ids=["in order", "atomic"])
def test_split_k_may_add_its_parts_in_place(seed):
    case = cases.split_k(4, in_place=True, seed=seed)
    assert checked(case).verdict == "fail"
    assert checked(case, allow="split-k-rounded").verdict == "usual"


def test_only_the_hardwares_fp8_sum_passes_unasked():
    in_f16 = cases.matmul(kernels.narrow_accumulator, "e4m3", "f16")
    assert outcome(checked(in_f16)) == ("fail", "f16-accumulator")
    _, case = case_named("Ada's e5m2 into f32")
    noise = np.std(case.result - case.exact) * normal(case.exact.shape, 5)
    assert checked(case, case.exact + noise).verdict == "fail"


def test_a_short_sum_of_16_bit_inputs_is_a_fault():
    case = cases.matmul(lambda a, b: mma(a, b, "H100", "e4m3"), "bf16", "f32")
    assert outcome(checked(case)) == ("fail", "short-accumulator")
    assert checked(case, allow="short-accumulator").verdict == "usual"


@pytest.mark.parametrize("value", [1, 0.1])
def test_wide_inputs_that_are_fp8_values_by_chance_get_no_leniency(value):
    a, b = np.ones((4, 2048), np.float32), np.full((2048, 4), 2.0**-6, np.float32)
    b[0] = 256
    got = mma(a, b, "H100", "e4m3") * np.float32(value)
    assert check("matmul", a * np.float32(value), b, got=got, dtype="f32").verdict == "fail"


def test_adas_sum_may_begin_with_the_bias():
    a, b = cases.fp8("Ada", depth=32).inputs
    bias = normal((24, 24), 3, 10)
    got = mma(a.astype(np.float32), b.astype(np.float32), "Ada", "e4m3", bias)
    assert outcome(check("matmul", a, b, bias=bias, got=got)) == ("usual", "short-accumulator")


def test_noise_is_not_taken_for_tf32_in_an_attention():
    _, case = case_named("TF32 attention")
    noisy = case.exact * (1 + 5e-4 * normal(case.exact.shape, 5))
    assert outcome(checked(case, noisy, allow="tf32-inputs")) == ("fail", "unexplained")


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_16_bit_tanh_instructions_fail(dtype):
    case = cases.of_one_input(
        "tanh", lambda x: kernels.tanh_in_16_bits(x, dtype), np.tanh, dtype, 1
    )
    assert outcome(checked(case)) == ("fail", "truncation")
    assert outcome(checked(case, allow="truncation")) == ("usual", "truncation")


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: 0.5 * x * (1 + sfu.tanh(0.7978846 * (x + 0.044 * x**3))),
        lambda x: np.where(x < -3.5, 0, kernels.gelu_by_tanh(x)),
        lambda x: 0.5 * x * (1 + kernels.tanh_in_16_bits(0.7978846 * (x + 0.044715 * x**3), "f16")),
    ],
    ids=["short constant", "cut tail", "16-bit tanh"],
)
def test_a_gelu_that_errs_more_than_its_tanh_fails(kernel):
    _, case = case_named("GELU in f16")
    assert checked(case, kernel(case.inputs[0].astype(np.float32))).verdict == "fail"


def test_a_formula_may_use_an_approximate_function():
    a, b = (cast(normal(8192, seed, 2), "f16") for seed in (0, 1))
    got = stored(kernels.gelu_by_tanh(a) * b, "f16")
    report = check("gelu_tanh(a)*b", {"a": a, "b": b}, got=got)
    assert outcome(report) == ("usual", "approximate-function")


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
@pytest.mark.parametrize("op", ["sigmoid", "softmax", "log_softmax"])
def test_ex2_rcp_and_lg2_need_no_leniency(op, dtype):
    case = cases.of_one_input(op, getattr(kernels, op), np.asarray, dtype)
    assert checked(case, strict=True).verdict in ("exact", "close")


def test_an_unstable_formula_may_be_allowed():
    x = normal(4096, scale=0.01)
    got = 2 / (1 + np.exp(-2 * x)) - 1
    assert outcome(check("tanh", x, got=got)) == ("fail", "f32-formula")
    assert outcome(check("tanh", x, got=got, allow="f32-formula")) == ("usual", "f32-formula")
    assert check("tanh", x, got=got * np.float32(1.001), allow="f32-formula").verdict == "fail"


def test_rounded_steps_may_be_allowed():
    x = cast(normal(4096))
    grown = cast(np.exp(2 * x))
    got = cast(cast(grown - 1) / cast(grown + 1))
    assert outcome(check("tanh", x, got=got)) == ("fail", "stepwise")
    assert outcome(check("tanh", x, got=got, allow="stepwise")) == ("usual", "stepwise")


@pytest.mark.parametrize("cause", ["region", "dropped-k-tail", "unexplained", "tf32"])
def test_a_mistake_cannot_be_allowed(cause):
    with pytest.raises(InputError, match="split-k-rounded"):
        check("tanh", 1.0, got=1.0, allow=cause)


def test_the_assertion_takes_allow():
    cause, case = case_named("7 rounded parts")
    with pytest.raises(AssertionError):
        assert_correct("matmul", *case.inputs, got=case.stored())
    assert assert_correct("matmul", *case.inputs, got=case.stored(), allow=cause).verdict == "usual"
