from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from plans import computed

from sparcel.runtime.transposes import turned


@pytest.mark.parametrize("dtype", [bool, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(523, 517), (9, 30011), (131, 45, 47), (17, 1, 16, 1031)])
def test_a_transpose_is_copied_exactly_whatever_its_other_strides(shape, dtype):
    whole = np.random.default_rng(0).integers(2 if dtype is bool else 2048, size=[n + 1 for n in shape]).astype(dtype)
    inner = whole[(slice(1, None),) * len(shape)]
    for view in (inner, inner[::-1], np.broadcast_to(inner[:1], shape)):
        for order in permutations(range(len(shape))):
            x = view.transpose(order)
            assert_array_equal(copy := turned(x), x, strict=True)
            is_across = x.strides[-1] not in (0, x.itemsize) and x.shape[-1] > 1
            assert copy.flags.c_contiguous if is_across else copy is x


def test_a_matrix_is_added_to_its_transpose():
    x = np.random.default_rng(0).standard_normal((600, 600), np.float32)
    assert_array_equal(computed(lambda x: x + x.T, x), x + x.T)
