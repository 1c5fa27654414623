"""A mistake that stays within the error bound fails even if only a part of the output has it."""

import numpy as np
import pytest
from commands.check.outputs import BFLOAT16, truncated
from scipy.special import softmax

import bf16cli


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("part", [np.s_[:0], np.s_[:24], np.s_[-4:], np.s_[:, 32:]], ids=str)
def test_a_matmul_that_casts_its_inputs_in_some_tiles(part):
    a, b = normal(32, 16384) + 1, normal(16384, 64, seed=1) + 1
    got = a @ b
    got[part] = (a.astype(BFLOAT16).astype(np.float32) @ b.astype(BFLOAT16).astype(np.float32))[
        part
    ]
    report = bf16cli.check("matmul", a, b, got=got)
    expected = ("fail", "bf16-inputs") if got[part].size else ("close", "f32-formula")
    assert (report.verdict, report.cause.id) == expected


@pytest.mark.parametrize("rows", [0, 4, 32, 60])
def test_a_gradient_that_is_truncated_in_some_rows(rows):
    x, grad = (normal(64, 512, seed=seed).astype(BFLOAT16) for seed in range(2))
    p, wide = softmax(x.astype(np.float32), -1), grad.astype(np.float32)
    result = p * (wide - (p * wide).sum(-1, keepdims=True))
    got = result.astype(BFLOAT16)
    got[:rows] = truncated(result[:rows]).astype(BFLOAT16)
    report = bf16cli.check("softmax", x, backward=True, grad=grad, got=got)
    assert report.passed == (not rows)
    assert not rows or report.cause.id == "truncation"
