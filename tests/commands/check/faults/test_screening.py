"""Outputs so large that fault models are first tried on a part of the sample."""

import numpy as np
import pytest
from commands.check.outputs import truncated
from support import cast

import bf16cli

SHAPES = {"short rows": (40, 700), "rows of several chunks": (2, 70_000)}


def softmax(x):
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def with_padding(x):
    return softmax(np.pad(x, ((0, 0), (0, -x.shape[1] % 1024))))[:, : x.shape[1]]


KERNELS = {
    "truncation": lambda x: truncated(softmax(x)),
    "scale-factor": lambda x: 1.25 * softmax(x),
    "layout": lambda x: np.roll(softmax(x), 1, axis=-1),
    "zero-padding": with_padding,
    "region": lambda x: softmax(x) * (np.arange(x.shape[1]) < x.shape[1] - 5),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("cause", KERNELS)
def test_the_cause_is_named(shape, cause):
    x = cast(np.random.default_rng(0).normal(-4, 1, shape).astype(np.float32), "bf16")
    got = cast(KERNELS[cause](x).astype(np.float32), "bf16")
    report = bf16cli.check("softmax", x, got=got, dtype="bf16")
    assert (report.verdict, report.cause.id) == ("fail", cause)
