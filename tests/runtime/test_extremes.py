"""The kernel for the largest rows at each id, against `np.maximum.at`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import computed

ODD = [np.nan, np.inf, -np.inf, 0.0, -0.0]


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
