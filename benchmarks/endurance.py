"""Long runs and tight limits.

    python benchmarks/endurance.py flat [--steps 100000]   # memory and descriptors must not grow
    python benchmarks/endurance.py tight [--devices 16]    # a 64 MB /dev/shm, a read-only home, 1,024 descriptors

`tight` needs Linux's `unshare`, and root or user namespaces.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections import deque
from itertools import cycle, islice

import faults
import numpy as np
import psutil

import sparcel as sp


def growth(cluster, steps):
    """How many bytes and descriptors the driver and each actor gain, after a tenth as many steps to warm up."""
    batches = [faults.examples(2048, k) for k in range(16)]  # large enough to travel in shared memory
    with faults.trainer(cluster) as trainer:
        pids, readings = {"driver": os.getpid()} | {device.name: device.pid for device in cluster.devices}, []
        for count in (steps // 10, steps):
            deque(trainer.run(islice(cycle(batches), count)), 0)
            readings.append([(p.memory_info().rss, p.num_fds()) for p in map(psutil.Process, pids.values())])
    return dict(zip(pids, np.subtract(readings[1], readings[0]).tolist(), strict=True))


def flat(options):
    with sp.Cluster.local(2, hosts=options.hosts) as cluster:
        for name, (memory, descriptors) in growth(cluster, options.steps).items():
            print(f"{name}: {memory / 1024:+,.0f} KiB and {descriptors:+} descriptors in {options.steps:,} steps")
            assert memory < 8 << 20 and descriptors <= 0


def tight(options):
    with tempfile.TemporaryDirectory() as home:
        mounts = 'mount -t tmpfs -o size=64m shm /dev/shm && mount -t tmpfs -o ro home "$HOME" && exec "$@"'
        environment = {k: v for k, v in os.environ.items() if k not in ("SPARCEL_CACHE", "XDG_CACHE_HOME")}
        command = ["unshare", *(["-r"] if os.getuid() else []), "-m", "sh", "-c", mounts, "sh", sys.executable]
        arguments = [__file__, "confined", f"--devices={options.devices}", f"--hosts={options.hosts}"]
        sys.exit(subprocess.call([*command, *arguments], env=environment | {"HOME": home}))


def confined(options):
    """Each step moves 256 MB of rows, which is more than /dev/shm holds."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    batch, losses = np.random.default_rng(0).permutation(1 << 17), []
    for cluster in (sp.Cluster.local(options.devices, hosts=options.hosts), sp.Cluster.inline(1)):
        model = (
            lambda table, ids: np.mean(np.tanh(table[ids]) ** 2),
            sp.init.normal((1 << 17, 256)),
            sp.optim.SGD(1e6),
        )
        strategy = sp.Strategy(replicas=len(cluster.devices), layouts={"*": "rows"})
        with cluster, sp.Trainer(*model, devices=cluster, strategy=strategy) as trainer:
            losses.append(list(trainer.run([batch] * 3)))
            most = max(psutil.Process(pid).num_fds() for pid in [os.getpid(), *(d.pid for d in cluster.devices)])
            print(f"{len(cluster.devices)} device(s): losses {losses[-1]}, at most {most} descriptors in a process")
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert not os.listdir("/dev/shm") and not os.access(os.environ["HOME"], os.W_OK)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["flat", "tight", "confined"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--devices", type=int, default=16)
    parser.add_argument("--hosts", type=int, default=1)
    arguments = parser.parse_args()
    {"flat": flat, "tight": tight, "confined": confined}[arguments.check](arguments)
