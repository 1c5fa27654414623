"""A matmul's operands may have scales, which are given or are found in wide inputs."""

import numpy as np
import pytest
from hardware import cases, kernels
from hardware.cases import stored, wide
from hardware.tensor_cores import mma
from support import finding_ids, normal

from bf16cli import check, op
from bf16cli.errors import InputError

A, B = stored(normal((24, 300), 1), "e4m3"), stored(normal((300, 160), 2), "e4m3")


def scales(*shape):
    return np.random.default_rng(sum(shape)).uniform(0.01, 0.05, shape).astype(np.float32)


def repeated(scale, blocks, like):
    """The scale of each element, for blocks of that shape."""
    full = np.kron(np.atleast_2d(scale), np.ones(blocks))
    return full[: like.shape[0], : like.shape[1]]


# The two scales, and the shapes of their blocks.
LAYOUTS = {
    "tensor": (scales(), scales(1), A.shape, B.shape),
    "row": (scales(24, 1), scales(1, 160), (1, 300), (300, 1)),
    "block": (scales(24, 3), scales(3, 2), (1, 128), (128, 128)),
    "32 terms": (scales(24, 10), scales(10, 160), (1, 32), (32, 1)),
}


def product(layout):
    scale_a, scale_b, block_a, block_b = LAYOUTS[layout]
    return (wide(A) * repeated(scale_a, block_a, A)) @ (wide(B) * repeated(scale_b, block_b, B))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_scale_applies_to_its_block(layout):
    scale_a, scale_b = LAYOUTS[layout][:2]
    got = stored(product(layout), "bf16")
    assert check("matmul", A, B, got=got, scale_a=scale_a, scale_b=scale_b).verdict == "exact"
    as_weight = {"scale_a": scale_a, "scale_b": scale_b.T, "transpose_b": True}
    assert check("matmul", A, B.T, got=got, **as_weight).verdict == "exact"
    assert check("matmul", A, B, got=got, scale_a=scale_a).verdict == "fail"


def test_a_vector_has_a_scale_for_each_row_or_column():
    scale_a, scale_b = (scale.ravel() for scale in LAYOUTS["row"][:2])
    options = {"got": stored(product("row"), "bf16"), "scale_a": scale_a, "scale_b": scale_b}
    assert check("matmul", A, B, **options).verdict == "exact"
    assert check("matmul", A, B.T, transpose_b=True, **options).verdict == "exact"
    options["got"] = options["got"].reshape(2, 12, 160)
    assert check("matmul", A.reshape(2, 12, 300), B, **options).verdict == "exact"


def test_integers_may_have_scales_and_the_bias_has_none():
    a, b = (np.rint(20 * wide(x)).astype(np.int8) for x in (A, B))
    bias = stored(normal(160), "bf16")
    got = stored(wide(a) @ wide(b) * 0.001 * 0.5 + wide(bias), "bf16")
    report = check("matmul", a, b, bias=bias, got=got, scale_a=0.001, scale_b=0.5)
    assert report.verdict in ("exact", "close")


def test_op_applies_the_scales_too():
    scale_a, scale_b = LAYOUTS["block"][:2]
    report = op("matmul", A, B, scale_a=scale_a, scale_b=scale_b)
    errors = wide(stored(product("block"), "bf16")) - product("block")
    assert report.abs_error.max == pytest.approx(np.abs(errors).max(), rel=1e-3)


@pytest.mark.parametrize("shape", [(7,), (5, 1), (24, 7), (2, 24, 1)])
def test_scales_must_divide_the_operand(shape):
    with pytest.raises(InputError, match="Shapes do not match"):
        check("matmul", A, B, got=stored(product("row"), "bf16"), scale_a=scales(*shape))


def test_block_scaled_tensor_cores_are_usual_unless_a_scale_is_misplaced():
    scale_a, scale_b = LAYOUTS["block"][:2]

    def verdict(used):
        got = kernels.block_scaled(A.astype(np.float32), B.astype(np.float32), scale_a, used)
        return check(
            "matmul", A, B, got=stored(got, "f16"), scale_a=scale_a, scale_b=scale_b
        ).verdict

    assert verdict(scale_b) == "usual"
    assert verdict(scale_b[[0, 1, 1]]) == "fail"


def test_a_scale_that_was_applied_first_is_found():
    a, b = A.astype(np.float32), B.astype(np.float32)
    scaled, got = (a * np.float32(0.0123), b * np.float32(0.0771)), mma(a, b, "H100", "e4m3")
    report = check("matmul", *scaled, got=stored(got * 0.0123 * 0.0771, "f16")).to_dict()
    assert (report["verdict"], finding_ids(report)) == (
        "usual",
        ["short-accumulator", "hidden-scale"],
    )
    assert check("matmul", *scaled, got=stored(got * 0.0123 * 0.0775, "f16")).verdict == "fail"


def test_an_attention_rounds_its_weights_to_fp8_only_if_all_its_inputs_are_fp8():
    case = cases.attention("e4m3")
    q, k, v = (x.astype(np.float32) for x in case.inputs)
    got, scaled_v = case.stored(case.result * 0.37), v * np.float32(0.37)
    assert check("attention", q, k, scaled_v, got=got).verdict == "close"
    assert (
        check("attention", q * (1 + normal(q.shape, 9, 1e-4)), k, scaled_v, got=got).verdict
        == "fail"
    )
