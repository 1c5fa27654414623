"""The search for twins and for weights, on cases whose answers are known."""

import numpy as np
import pytest

from bf16cli.commands.diff.matching.nearest import nearest
from bf16cli.commands.diff.matching.weights import WeightFinder
from bf16cli.commands.diff.recorded import Recording


@pytest.mark.parametrize("count", [1, 7, 500, 20_011])
def test_a_point_with_a_near_twin_finds_it(count):
    rng = np.random.default_rng(count)
    others, order = rng.standard_normal((count, 9), np.float32), rng.permutation(count)
    points = others[order] + 1e-4 * rng.standard_normal((count, 9), np.float32)
    found, distances = nearest(points, others, 1e-5)
    assert np.array_equal(found, order)
    assert np.allclose(distances, np.linalg.norm(points - others[order], axis=1))


@pytest.mark.parametrize("seed", range(8))
def test_weights_are_found_however_they_are_fused_and_turned(torch, seed):
    from bf16cli.commands.diff.recording.fingerprints import weight_of

    def side(tensors):
        return Recording(weights={name: weight_of(name, t, True) for name, t in tensors.items()})

    def lone(a, b):
        return WeightFinder(side(a), side(b)).lone, WeightFinder(side(b), side(a)).lone

    torch.manual_seed(seed)
    parts = {name: torch.randn(8 + seed, 12).bfloat16() for name in "qkv"}
    biases = {f"{name}.bias": torch.randn(8 + seed).bfloat16() for name in "qkv"}
    fused = torch.cat([*parts.values(), torch.zeros(3, 12)])[torch.randperm(27 + 3 * seed)]
    port = {"w": fused.T if seed % 2 else fused, "b": torch.cat(list(biases.values()))}
    assert lone(parts | biases, port) == (set(), set())
    parts["k"][seed, seed] *= 1 + 2**-7
    assert lone(parts | biases, port) == ({"k"}, {"w"})
