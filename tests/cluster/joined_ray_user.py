"""A user with a Ray of their own, which has 3 CPUs. Run by test_joined_ray.py, in a private Ray's environment."""

import os
import subprocess
import sys

import numpy as np
import pytest
import ray

import sparcel as sp
from sparcel.cluster import actors


def total(devices):
    return sp.Job(lambda s, x: (s + x.sum(), s), 0, devices=devices, strategy=sp.Strategy(layouts={"*": "mirrored"}))


def groups():
    return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())


def owner():
    actors.start_private_ray(os.environ["HOME"], 3)
    address = ray.get_runtime_context().gcs_address
    with total(2) as first, sp.Cluster.connect("auto", 1, "1MiB") as small, total(small) as second:
        assert groups() == 2 and [(d.host, d.memory) for d in small.devices] == [("127.0.0.1", 1 << 20)]
        assert list(first.run([np.arange(4)] * 2)) == list(second.run([np.arange(4)] * 2)) == [0, 6]
        with pytest.raises(sp.PlacementError, match=r"2 device\(s\) need 1 CPU\(s\) each.*hold 3 such.*0 CPU"):
            total(sp.Cluster.connect(address, 2, wait=1))
    with pytest.raises(sp.PlacementError, match="is connected to the Ray at"):
        sp.Cluster.connect("127.0.0.1:1", 1)
    assert ray.is_initialized() and groups() == 0
    subprocess.run([sys.executable, __file__, "guest"], env=os.environ | {"RAY_ADDRESS": address}, check=True)
    assert ray.cluster_resources()["CPU"] == 3 and groups() == 0


def guest():
    with total(1) as job:
        assert job.step(np.ones(2, int)) == 0 and groups() == 1
    assert not ray.is_initialized()


if __name__ == "__main__":
    guest() if "guest" in sys.argv else owner()
