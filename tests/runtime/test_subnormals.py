import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from plans import computed
from threadpoolctl import threadpool_limits

from sparcel.runtime import products
from sparcel.runtime.subnormals import flushing

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64" or not products._processor(), reason="x86 alone")
SUBNORMAL = np.float32(2.0**-140)


@pytest.mark.parametrize("size", [48, 300])
def test_a_product_takes_subnormal_numbers_for_zero_and_the_next_op_does_not(size):
    def both(x, w):
        return (product := x @ w), product + x

    x = np.full((size, size), SUBNORMAL)
    with threadpool_limits(1):
        product, total = computed(both, x, np.ones_like(x))
    assert not product.any()
    assert (total == SUBNORMAL).all()


def test_a_kernel_that_fails_leaves_the_thread_as_it_was():
    with pytest.raises(ValueError, match="mismatch"):
        flushing(np.matmul)(np.ones(2), np.ones(3))
    assert SUBNORMAL * np.float32(2) > 0


ON_TWO_THREADS = """
import numpy as np
import sparcel as sp
from sparcel.runtime import process

x = np.full((512, 512), 2.0**-140, np.float32)
with sp.Job(lambda ones, x: (ones, x @ ones), np.ones_like(x)) as job:
    process.dedicate(2)
    print(np.count_nonzero(job.step(x)))
"""


def test_the_threads_that_an_actor_starts_flush_too():
    as_in_ray = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", ON_TWO_THREADS], env=as_in_ray, text=True) == "0\n"
