"""Outputs whose errors are set by hand, and what the stages of `check` make of them."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from support import DTYPES
from threshold_cases import Case

import bf16cli
from bf16cli.commands.check import report, rule

BFLOAT16 = DTYPES["bf16"]
# One ULP of bf16 between 1 and 2, where all references here lie.
ULP = 2.0**-7


def truncated(values, bits=16):
    return (values.astype(np.float32).view(np.uint32) >> bits << bits).view(np.float32)


def scattered(shape, counts, seed=0):
    """Zeros, but for `counts[value]` elements of each value. One seed fills the same places."""
    flat = np.zeros(np.prod(shape))
    values = np.repeat(list(counts), list(counts.values()))
    flat[np.random.default_rng(seed).permutation(flat.size)[: values.size]] = values
    return flat.reshape(shape)


def both_ways(shape, count, size=1, seed=0):
    """`count` errors of that size, of which half go up and half go down."""
    return scattered(shape, {size: count // 2, -size: count - count // 2}, seed)


def expected_values(shape):
    return 1.25 + ULP * np.random.default_rng(1).integers(0, 64, shape)


def references(shape, fractions=0):
    """They lie `fractions` of a ULP above their expected values, and no two are equal."""
    jitter = np.random.default_rng(2).uniform(-1e-4, 1e-4, shape)
    return expected_values(shape) + ULP * (fractions + jitter)


def output(ulps):
    return (expected_values(ulps.shape) + ULP * ulps).astype(BFLOAT16)


def compared(ulps, fractions=0, baseline=None, **options):
    """The report on an output that is so many ULP off. `baseline` is in ULP too."""
    if baseline is not None:
        options["baseline"] = output(baseline)
    return bf16cli.compare(output(ulps), references(ulps.shape, fractions), **options)


def stages(judge, *args, **options):
    """Calls `judge`, and returns its report with the results of the stages that led to it."""
    with (
        patch.object(rule, "decide", wraps=rule.decide) as decide,
        patch.object(report, "where_of", wraps=report.where_of) as where_of,
    ):
        result = judge(*args, **options)
    assessment, diagnosis, _ = decide.call_args.args
    return SimpleNamespace(
        report=result,
        sample=assessment.sample,
        stats=assessment.stats,
        diagnosis=diagnosis,
        location=where_of.call_args.args[0] if where_of.called else None,
    )


def sample_of(ulps, fractions=0, baseline=None):
    return stages(compared, ulps, fractions, baseline).sample


class TwoSidedCases:
    """A decorator that makes a threshold's case of a question with one argument.

    The answer must be no to the first of the two `inputs`, and yes to the second. Each value in
    `moved` must change one of the answers.
    """

    def __init__(self):
        self.all = []

    def __call__(self, name, inputs, moved):
        def add(question):
            self.all.append(Case(name, lambda: list(map(question, inputs)), [False, True], moved))

        return add
