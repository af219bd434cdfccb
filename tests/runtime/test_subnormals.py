import os
import platform
import subprocess
import sys

import numpy as np
import pytest

import sparcel as sp
from sparcel.runtime import products, subnormals

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64" or not products._processor(), reason="x86 alone")
SUBNORMAL = np.float32(2.0**-140)


def both(state, x):
    return state, ((product := x @ np.ones(x.shape, x.dtype)), product + x)


@pytest.mark.parametrize("size", [96, 300])
def test_an_actors_product_takes_subnormal_numbers_for_zero_and_its_next_op_does_not(size, actors):
    with sp.Job(both, (), devices=actors) as job:
        product, total = job.step(np.full((size, size), SUBNORMAL))
    assert not product.any()
    assert (total == SUBNORMAL).all()


def test_the_users_own_process_keeps_them():
    with sp.Job(both, ()) as job:
        assert (job.step(np.full((300, 300), SUBNORMAL))[0] == 300 * SUBNORMAL).all()


def test_a_kernel_that_fails_leaves_the_thread_as_it_was(monkeypatch):
    monkeypatch.setattr(subnormals, "_is_allowed", True)
    with pytest.raises(ValueError, match="mismatch"):
        subnormals.flushing(np.matmul)(np.ones(2), np.ones(3))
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
