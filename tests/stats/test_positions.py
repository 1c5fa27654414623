import numpy as np
import pytest

from bf16cli.stats.positions import distinct_with_places, first_of_each


@pytest.mark.parametrize("arrange", [np.asarray, np.sort])
@pytest.mark.parametrize("count", [0, 1, 500])
def test_they_agree_with_numpy(arrange, count):
    numbers = arrange(np.random.default_rng(0).integers(100, size=count))
    found, first, places = np.unique(numbers, return_index=True, return_inverse=True)
    assert all(map(np.array_equal, distinct_with_places(numbers), (found, places)))
    assert np.array_equal(first_of_each(numbers), first)
