"""The kernels for the top of each row and for searches, against Python's sort and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import computed

import sparcel as sp

ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0]


@pytest.mark.parametrize("seed", range(16))
def test_the_top_values_stand_in_order_with_nan_first_and_ties_by_position(seed):
    rng = np.random.default_rng(seed)
    shape = [(3000,), (30, 101), (7, 50, 8), (2100, 2)][seed % 4]
    values = [*rng.normal(size=rng.choice([3, 5000])), *ODD[rng.integers(3) :]]
    x = rng.choice(values, shape).astype([np.float32, np.float64][seed % 3 > 0])
    x, k = np.sort(x) if seed % 5 == 0 else x, min(shape[-1], rng.choice([2, 7, 100]))

    def best(row):
        return sorted(range(len(row)), key=lambda j: (0, 0) if np.isnan(row[j]) else (1, -row[j]))[:k]

    for turn in (lambda x: x, lambda x: x[::-1], lambda x: x[..., ::-1]):
        found = computed(lambda x, turn=turn: sp.nn.top_k(turn(x), k)[1], x)
        assert_array_equal(found, np.apply_along_axis(best, -1, turn(x)))


def test_more_than_there_are_is_refused():
    with pytest.raises(sp.StepError, match="no 3 largest among 2"):
        computed(lambda x: sp.nn.top_k(x[x > 0], 3)[1], np.array([1.0, -1, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("length", "k"), [(32, 2), (33, 16), (63, 17), (64, 32), (95, 3), (1000, 40), (30_001, 300)])
def test_rows_with_few_and_with_many_candidates_side_by_side(dtype, length, k):
    noise = np.random.default_rng(0).normal(size=length)
    masked = np.where(np.arange(length) < length - k // 2, -np.inf, noise)
    periodic = [noise + 9 * (np.arange(length) % period == 1) for period in (32, 33, 65)]
    rows = [noise, np.sort(noise), -np.sort(noise), noise * 0, noise * np.nan, noise.round(), masked, *periodic]
    x = np.tile(np.array(rows, dtype), (8, 1))
    wanted = np.lexsort((-x, ~np.isnan(x)))[:, :k]
    assert_array_equal(computed(lambda x: sp.nn.top_k(x, k)[1], x), wanted, strict=True)


def test_no_rows_have_no_top():
    x = np.ones((50, 100))
    assert computed(lambda x: sp.nn.top_k(x[x[:, 0] < 0], 3)[1], x).shape == (0, 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 64, 1001])
def test_values_are_placed_on_either_side_of_their_equals(dtype, count):
    rng = np.random.default_rng(count)
    values = np.array([*rng.integers(-99, 99, 50), *([-(2**63), 2**63 - 1] if dtype is np.int64 else ODD)], dtype)
    known, x = np.sort(rng.choice(values, count)), rng.choice(values, (301, 14))

    def places(known, x):
        return [np.searchsorted(known, x.T[::2], side) for side in ("left", "right")]

    assert_array_equal(computed(places, known, x), places(known, x), strict=True)
