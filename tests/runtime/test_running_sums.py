"""The compiled running sum, against NumPy's."""

import numpy as np
import pytest

import sparcel as sp


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("axis", range(3))
def test_a_running_sum_has_numpys_bits_and_leaves_its_operand_alone(axis, dtype):
    x = (10 * np.random.default_rng(0).normal(size=(30, 17, 9))).astype(dtype)

    def sums(x, mask):
        return [np.cumsum(y, axis) for y in (x, x[::-1, :, ::-1], x.swapaxes(0, 2), x[mask], x[:, :, :1])]

    with sp.Job(lambda x, mask: (x, sums(x, mask)), x) as job:
        for mask in np.arange(30) < [[0], [1], [20]]:
            for ours, numpys in zip(job.step(mask), sums(x, mask), strict=True):
                np.testing.assert_array_equal(ours, numpys, strict=True)
