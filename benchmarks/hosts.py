"""A Ray cluster of three hosts on one Linux machine, and what Sparcel does on it.

    python benchmarks/hosts.py [check ...]

Each host has its own network, processes, checkpoint folder and 64 MB /dev/shm, in namespaces with no way out,
which end with the script. A switch in this script carries their packets, and can delay them or cut a link. It
needs `unshare`, `nsenter`, `ip` and /dev/net/tun, and root or user namespaces.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import shutil
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path
from subprocess import PIPE

import faults
import numpy as np
from psutil import process_iter

import sparcel as sp
from sparcel.cluster import private_ray
from sparcel.cluster.checkpoint_folder import checkpoints_in

IPS = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]  # the driver is on the first
HEAD, DASHBOARD = f"{IPS[0]}:6379", "http://127.0.0.1:8265"
DISK = Path.home() / "disk"  # each host has its own
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001


def run(*command):
    return subprocess.run([str(word) for word in command], check=True, stdout=PIPE, text=True).stdout


class Hosts:
    def __init__(self):
        self.delay = multiprocessing.RawValue(ctypes.c_double, 0)
        self.cut = multiprocessing.RawValue(ctypes.c_bool, False)  # the link between the second and the third
        self.inits = [None, *(self._new_host() for _ in IPS[1:])]
        cards = [self._plug(k) for k in range(len(IPS))]
        multiprocessing.get_context("fork").Process(target=self._switch, args=(cards,), daemon=True).start()
        common = ["--num-cpus=1", "--num-gpus=0", '--resources={"TPU": 0}', f"--object-store-memory={80 << 20}"]
        common.append("--include-log-monitor=False")
        head = ["--head", "--port=6379", "--no-monitor", f"--include-dashboard={'job' in CHOSEN}"]
        DISK.mkdir()
        for k, ip in enumerate(IPS):
            for own in ("/dev/shm", DISK):
                self.on(k, "mount", "-t", "tmpfs", "-o", "size=64m", "own", own)
            self.on(k, *RAY, "start", f"--node-ip-address={ip}", *common, *([f"--address={HEAD}"] if k else head))

    def on(self, k, *command):
        inside = ["nsenter", "--target", self.inits[k], "--net", "--mount", "--pid"] if k else []
        with tempfile.TemporaryFile("w+") as said:  # not a pipe, which Ray's daemons would keep open
            code = subprocess.call([str(word) for word in (*inside, *command)], stdout=said, stderr=said)
            said.seek(0)
            text = said.read()
        assert not code, text
        return text

    def unplug(self, k):
        """The end of a namespace's first process is the end of all its others."""
        os.kill(self.inits[k], signal.SIGKILL)
        self.inits[k] = None

    def _new_host(self):
        command = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-c", "echo; exec sleep 1d"]
        parent = subprocess.Popen(command, stdout=PIPE, stderr=subprocess.DEVNULL)
        parent.stdout.readline()
        return int(run("ps", "-o", "pid=", "--ppid", parent.pid))

    def _plug(self, k):
        card, name = os.open("/dev/net/tun", os.O_RDWR), f"card{k}"
        fcntl.ioctl(card, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADERS))
        if k:
            run("ip", "link", "set", name, "netns", self.inits[k])
        self.on(k, "ip", "address", "add", f"{IPS[k]}/24", "dev", name)
        self.on(k, "ip", "link", "set", name, "mtu", 60000, "up")
        self.on(k, "ip", "link", "set", "lo", "up")
        return card

    def _switch(self, cards):
        places, waiting = {bytes(map(int, ip.split("."))): k for k, ip in enumerate(IPS)}, deque()
        listening = list(cards)
        while True:
            pause = max(0, waiting[0][0] - time.monotonic()) if waiting else None
            for card in select.select(listening, [], [], pause)[0]:
                try:
                    packet = os.read(card, 1 << 16)
                except OSError:
                    listening.remove(card)
                    continue
                target = places.get(packet[16:20])
                if target is not None and not (self.cut.value and {cards.index(card), target} == {1, 2}):
                    waiting.append((time.monotonic() + self.delay.value, cards[target], packet))
            while waiting and waiting[0][0] <= time.monotonic():
                with suppress(OSError):
                    os.write(*waiting.popleft()[1:])


def one_device():
    with faults.trainer() as trainer:
        return faults.train(trainer), faults.state(trainer)


def difference(found, expected):
    gaps = [np.abs(np.subtract(found[0], expected[0])).max()]
    gap = max(gaps + [np.abs(found[1][name] - array).max() for name, array in expected[1].items()])
    assert gap < 1e-5, gap
    return f"differs from one device by {gap:.1e}"


def guarded(name):
    return {"checkpoints": sp.Checkpoints(DISK / name, every=faults.EVERY)}


def until(holds, what):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.5)


def equal(hosts):
    with sp.Cluster.connect(HEAD, 3, ports=(20000, 20009)) as cluster, faults.trainer(cluster) as trainer:
        assert [device.host for device in cluster.devices] == IPS, cluster.devices
        print("three hosts:", difference((faults.train(trainer), faults.state(trainer)), one_device()))
        for k, ip in enumerate(IPS):
            assert f"{ip}:20000" in hosts.on(k, "ss", "-ltn")


def delay(hosts):
    """The longer delay counts the hops in a step, even on a busy machine."""
    description = Path(os.environ["HOME"], "slow.toml")
    for seconds, steps in ((0.005, 100), (0.2, 15)):
        description.write_text(f"version = 1\n[between_hosts]\nlatency = {seconds}\n[[hosts]]\n")
        with sp.Cluster.connect(HEAD, 3, rates=description) as cluster, faults.trainer(cluster) as trainer:
            trainer.step(faults.examples(faults.BATCH))
            hosts.delay.value = seconds
            ends = [time.perf_counter() for _ in trainer.run(faults.batches(steps))]
            hosts.delay.value = 0
            measured, estimate = statistics.median(np.diff(ends[3:])), trainer.plan.estimate.step_seconds
        found = f"a step takes {measured * 1e3:.1f} ms; the simulator says {estimate * 1e3:.1f} ms"
        print(f"{seconds * 1e3:g} ms on each link: {found} ({estimate / measured - 1:+.0%})")


def job(hosts):
    folder = Path(os.environ["HOME"], "project")
    folder.mkdir()
    shutil.copy(faults.__file__, folder)
    script = "import faults; t = faults.trainer(3); print('loss', faults.train(t)[-1], len(t.plan.subgraphs))"
    (folder / "train.py").write_text(f"{script}; print({{d.host for d in t._engine.cluster.devices}})")
    said = hosts.on(
        0, *RAY, "job", "submit", "--address", DASHBOARD, "--working-dir", folder, "--", sys.executable, "train.py"
    )
    found = next(float(line.split()[1]) for line in said.splitlines() if line.startswith("loss "))
    assert "succeeded" in said and all(repr(ip) in said for ip in IPS) and abs(found - one_device()[0][-1]) < 1e-5, said
    print("ray job submit: it ran on the three hosts, and its last loss is that of one device")


def cut(hosts):
    with sp.Cluster.connect(HEAD, 3, timeout=5) as cluster, faults.trainer(cluster) as trainer:
        faults.train(trainer)
        hosts.cut.value, start = True, time.monotonic()
        try:
            faults.train(trainer)
        except sp.DeviceLostError as error:
            print(f"a cut link, with a timeout of 5 s: after {time.monotonic() - start:.1f} s, {error}")
        else:
            raise AssertionError("the cut went unnoticed")
        finally:
            hosts.cut.value = False


def stopped(hosts):
    with sp.Cluster.connect(HEAD, 3, timeout=10) as cluster, faults.trainer(cluster, **guarded("stopped")) as trainer:
        pids, expected = [device.pid for device in cluster.devices], faults.train(trainer)
        trainer.restore(checkpoints_in(Path(DISK, "stopped"))[0])
        hosts.on(1, "kill", "-STOP", pids[1])
        assert list(trainer.run(islice(faults.batches(), faults.EVERY, 7))) == expected[faults.EVERY : 7]
        assert [device.pid == pid for device, pid in zip(cluster.devices, pids, strict=True)] == [True, False, True]
        until(lambda: not Path(f"/proc/{hosts.inits[1]}/root/proc/{pids[1]}").exists(), "the stopped actor ends")
    print("a stopped actor on another host: it alone was replaced, and the losses have the unbroken bits")


def orphans(hosts):
    def actors():
        return sum("ray::SparcelDevice" in str(p.info["cmdline"]) for p in process_iter(["cmdline"]))

    script = "import faults, sys; faults.train(t := faults.trainer(3)); print(flush=True); sys.stdin.read()"
    options = {"cwd": Path(faults.__file__).parent, "env": os.environ | {"RAY_ADDRESS": HEAD}}
    until(lambda: not actors(), "earlier actors end")
    with subprocess.Popen([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE, **options) as driver:
        assert driver.stdout.readline() and actors() == 3
        driver.kill()
    until(lambda: not actors(), "the actors end")
    assert not any(hosts.on(k, "ls", "-A", "/dev/shm") for k in range(len(IPS)))
    print("a killed driver: no actor and nothing in /dev/shm is left")


def lost(hosts):
    with sp.Cluster.connect(HEAD, 3, timeout=10) as cluster, faults.trainer(cluster, **guarded("lost")) as trainer:

        def act(phase):
            if trainer.steps == 8 and phase == "update" and hosts.inits[2]:
                hosts.unplug(2)

        with faults.on_each_message(act):
            found = faults.train(trainer), faults.state(trainer)
        assert [device.host for device in cluster.devices] == IPS[:2] and trainer.steps == faults.STEPS
        print("a lost host: it went on with 2 devices, and", difference(found, one_device()))


CHECKS = {check.__name__: check for check in (equal, delay, job, cut, stopped, orphans, lost)}
CHOSEN = [name for name in CHECKS if name in sys.argv[1:]] or list(CHECKS)


def main():
    if unknown := set(sys.argv[1:]) - set(CHECKS):
        sys.exit(f"there is no check {unknown.pop()!r}; choose from {', '.join(CHECKS)}")
    if os.getpid() == 1 and os.environ.get("SPARCEL_IN_NAMESPACES"):
        hosts = Hosts()
        for name in CHOSEN:
            CHECKS[name](hosts)
        return
    home = private_ray.private_folder()
    environment = private_ray.environment(home) | {"SPARCEL_IN_NAMESPACES": "1", "RAY_AUTH_MODE": "token"}
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # it would keep each node to its loopback
    isolated = ["unshare", *(["-r"] if os.getuid() else []), "-nmpf", "--kill-child", "--mount-proc"]
    try:
        sys.exit(subprocess.call([*isolated, sys.executable, "-u", __file__, *sys.argv[1:]], env=environment))
    finally:
        shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    main()
