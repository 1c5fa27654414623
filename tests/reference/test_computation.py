"""What the commands rely on in a `Computation`, whatever its kind."""

from contextlib import contextmanager

import numpy as np
import pytest
from support import cast, normal

from bf16cli.commands.check.options import CheckSettings
from bf16cli.reference.bind import bind
from bf16cli.session import open_session


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


# Each name or formula, with the names of its inputs and its definition in NumPy.
KINDS = {
    "tanh": ("x", np.tanh),
    "softmax": ("x", softmax),
    "a*b + 1": ("ab", lambda a, b: a * b + 1),
    "matmul": ("ab", np.matmul),
    "attention": ("qkv", lambda q, k, v: softmax(q @ k.T / 4) @ v),
}
pytestmark = pytest.mark.parametrize("name", KINDS)


def inputs_of(name):
    return {key: normal((16, 16), seed) for seed, key in enumerate(KINDS[name][0])}


def in_numpy(name, inputs):
    return KINDS[name][1](*(values.astype(float) for values in inputs)).ravel()


@contextmanager
def bound(name):
    inputs = inputs_of(name)
    data = list(inputs.values()) if name.isidentifier() else [inputs]
    with open_session(CheckSettings.parse({"dtype": "bf16"})) as session:
        yield bind(name, data, session, is_checked=True), session


def test_the_exact_results_are_those_of_the_cast_inputs(name):
    exact = in_numpy(name, map(cast, inputs_of(name).values()))
    with bound(name) as (computation, _):
        positions = computation.sample_positions()
        assert positions.size
        np.testing.assert_allclose(computation.exact_at(positions), exact[positions], atol=1e-12)
        sample = computation.reference.at(positions)
        np.testing.assert_allclose(sample.exact, exact[positions], atol=1e-12)


def test_a_variant_without_casts_takes_the_inputs_as_given(name):
    with bound(name) as (computation, _):
        results = computation.without_casts().exact_at(np.arange(256))
    np.testing.assert_allclose(results, in_numpy(name, inputs_of(name).values()), atol=1e-12)


def test_the_emulation_and_the_expected_results_round_the_exact_ones(name):
    expected = cast(in_numpy(name, map(cast, inputs_of(name).values())))
    with bound(name) as (computation, session):
        emulation = computation.emulation({}, has_alternatives=False)
        emulated = [batch.result for task in emulation.tasks() for batch in emulation.batches(task)]
        written = computation.expected_results(session.workers).values(0, 256)
    np.testing.assert_array_equal(np.concatenate(emulated), expected)
    np.testing.assert_array_equal(written, expected)
