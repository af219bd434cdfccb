"""Stable sorts by packed keys, against NumPy's."""

import numpy as np
import pytest

import sparcel as sp

FLOATS = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-42, -1e-42, 1, -1, 2.5, -3e38]
VALUES = {
    "floats": np.float32(FLOATS),
    "wide floats": np.array([*FLOATS, 1 + 1e-12]),
    "ids": np.arange(-50, 900),
    "ends of int32": np.int32([-(2**31), -1, 0, 2**31 - 1]),
    "ends of uint32": np.uint32([0, 2**31, 2**32 - 1]),
    **{f"near 2**{n}": np.array([-(2**n), 1 - 2**n, 0, 2**n - 1]) for n in (50, 51, 52, 58, 59, 60, 63)},
    "ends of uint64": np.uint64([0, 5, 2**63, 2**64 - 1]),
}


@pytest.mark.parametrize("shape", [(2047,), (2048,), (40, 9, 8), (150, 15)])
@pytest.mark.parametrize("name", VALUES)
def test_ties_keep_their_order_along_any_axis(name, shape):
    x = np.random.default_rng(0).choice(VALUES[name], shape)
    with sp.Job(lambda s, x: (s, [np.argsort(x, axis) for axis in range(x.ndim)]), ()) as job:
        for axis, found in enumerate(job.step(x)):
            np.testing.assert_array_equal(found, np.argsort(x, axis, kind="stable"), strict=True)


@pytest.mark.parametrize("length", [1, 31, 32, 33, 64, 65])
@pytest.mark.parametrize("name", ["floats", "wide floats"])
def test_rows_around_the_size_of_a_block(name, length):
    x = np.random.default_rng(0).choice(VALUES[name], (1100, length))
    with sp.Job(lambda s, x: (s, np.argsort(x)), ()) as job:
        np.testing.assert_array_equal(job.step(x), np.argsort(x, kind="stable"), strict=True)


@pytest.mark.parametrize("name", VALUES)
def test_sorted_values_and_the_zeros_of_a_stable_sort(name):
    x = np.random.default_rng(0).choice(VALUES[name], (40, 90))
    with sp.Job(lambda s, x: (s, (np.sort(x, 0), np.sort(x, stable=True))), ()) as job:
        by_column, stable = job.step(x)
    np.testing.assert_array_equal(by_column, np.sort(x, 0), strict=True)
    assert stable.tobytes() == np.take_along_axis(x, np.argsort(x, kind="stable"), 1).tobytes()
