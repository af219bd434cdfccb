"""A step gets the last one's buffers back, so it faults few pages in."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sparcel as sp

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")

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


def test_in_the_users_process():
    faults = int(subprocess.check_output([sys.executable, "-c", STEPS], timeout=120))
    assert faults < 512  # the pages of one array


def faults(job, cluster, batch, steps):
    def so_far():
        return sum(int(Path(f"/proc/{d.pid}/stat").read_text().rpartition(")")[2].split()[7]) for d in cluster.devices)

    list(job.run([batch] * 3))
    before = so_far()
    list(job.run([batch] * steps))
    return (so_far() - before) / steps


def large_job(cluster):
    """Each entry of its batch makes two arrays of 40 MiB."""
    return sp.Job(lambda x, k: (x, np.cumsum(x + k[:, None], 1).max()), np.ones(5 << 20), devices=cluster)


def test_in_an_actor_with_no_memory_limit_however_large(actors):
    with large_job(actors) as job:
        assert faults(job, actors, np.zeros(1), 60) < 10  # half of what it would be with huge pages alone


def test_in_an_actor_with_a_limit_until_a_step_leaves_no_room():
    with sp.Cluster.local(1, memory="400MiB") as cluster, large_job(cluster) as job:
        assert faults(job, cluster, np.zeros(1), 60) < 10
        assert faults(job, cluster, np.zeros(3), 3) > 30
