"""The kernels for the largest values, against Python's sort and `np.maximum.at`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import sparcel as sp

ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0]


def computed(function, *arrays):
    with sp.Job(lambda s, b: (s, function(*b)), ()) as job:
        return job.step(arrays)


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


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("row", [(), (19,), (3, 8)])
def test_the_largest_rows_at_each_id(dtype, row):
    def raised(target, table, picks, ids):
        target = target.copy()
        np.maximum.at(target, ids, table[picks])
        return target

    rng = np.random.default_rng(0)
    target, table = (rng.choice([*rng.normal(size=99), *ODD], (rows, *row)).astype(dtype) for rows in (999, 700))
    arrays = target, table, rng.integers(700, size=2500), rng.integers(-999, 999, 2500)
    with np.errstate(invalid="ignore"):
        assert_array_equal(computed(raised, *arrays), raised(*arrays), strict=True)
