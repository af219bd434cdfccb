"""What a job asks of the user's process."""

import platform
import subprocess
import sys

import pytest

STEPS = """
import resource
import numpy as np
import sparcel as sp

def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

def step(x, _):
    return x, np.concatenate([np.sin(x + k)[::9] for k in range(8)]).sum()

with sp.Job(step, np.ones(1 << 18)) as job:
    list(job.run([0] * 3))
    before = faults()
    list(job.run([0] * 10))
    print(faults() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_a_step_in_the_users_process_gets_its_buffers_back():
    faults = int(subprocess.check_output([sys.executable, "-c", STEPS], timeout=120))
    assert faults < 512  # the pages of one array
