"""Ray's part: start an actor for each device, watch it, and end it."""

import gc
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sparcel.cluster.options import cores
from sparcel.graph.errors import DeviceLostError, PlacementError
from sparcel.graph.memory import no_collection

_START_SECONDS, _LEAVE_SECONDS = 240, 5
_STOPPED = "it stopped"


class SparcelDevice:
    """Its work arrives on channels, inside one call to `serve` that lasts until the job ends or recovers."""

    def open(self, threads: int, sharing: int, channels: dict[str, Any]) -> tuple[int, Sequence[Any]]:
        """`sharing` devices are on this machine. They wait awake only if each has a core."""
        with no_collection():
            from sparcel.runtime import process, socket_mailbox, worker  # noqa: F401 (which loads the kernels)

            process.dedicate(threads)
        self._mailbox = socket_mailbox.SocketMailbox(**channels, spins=sharing <= cores())
        return os.getpid(), tuple(self._mailbox.address)

    def serve(self, number: int, kind: str, peers: Sequence[Sequence[Any]]) -> None:
        from sparcel.runtime.process import keep_freed_memory
        from sparcel.runtime.worker import Worker

        self._mailbox.meet(peers)
        Worker(number, self._mailbox, kind, keep_freed_memory).serve()
        self._mailbox.close()
        del self._mailbox
        gc.collect()  # the worker's tables


@dataclass
class _Job:
    group: Any = None
    bundles: Sequence[tuple[int, str]] = ()  # for each device: its number in the group, and its node
    actors: dict[int, Any] = field(default_factory=dict)
    serving: list[Any] = field(default_factory=list)

    def check_hosts(self) -> None:
        if self.bundles and not {node for _, node in self.bundles} <= {n["NodeID"] for n in ray.nodes() if n["Alive"]}:
            raise DeviceLostError("a host was lost while the devices started")


class Actors:
    """The actors of each job, on the Ray that this process is connected to. Arguments and results are plain values."""

    def __init__(self) -> None:
        self._jobs = defaultdict[str, _Job](_Job)
        # A restarted actor or a retried call could apply an update twice.
        self._device: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(SparcelDevice)

    def ping(self) -> None:
        """The keeper answers only once its Ray is up."""

    def assign(self, name: str, group: Any, bundles: Sequence[tuple[int, str]]) -> None:
        """The job's devices will go in these bundles of a placement group."""
        self._jobs[name] = _Job(group, bundles)

    def start(self, name: str, settings: Sequence[Sequence[Any]]) -> list[Any]:
        """Start the actors that the job lacks, and open channels on all. Gives each device's pid and address."""
        job = self._jobs[name]
        job.check_hosts()
        for k in range(len(settings)):
            if k not in job.actors:
                where = job.group and PlacementGroupSchedulingStrategy(job.group, job.bundles[k][0])
                job.actors[k] = self._device.options(scheduling_strategy=where).remote()
        calls = [job.actors[k].open.remote(*mine) for k, mine in enumerate(settings)]
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            try:
                return ray.get(calls, timeout=1)
            except ray.exceptions.GetTimeoutError:
                job.check_hosts()
            except ray.exceptions.RayError as error:
                job.check_hosts()
                if isinstance(cause := getattr(error, "cause", None), PlacementError):
                    raise cause from None
                raise DeviceLostError(f"the devices did not start (every node needs Sparcel): {error}") from None
        raise DeviceLostError(f"the devices did not start in {_START_SECONDS} s")

    def serve(self, name: str, kinds: Sequence[str], peers: Sequence[Sequence[Any]]) -> None:
        job = self._jobs[name]
        job.serving = [job.actors[k].serve.remote(k, kind, peers) for k, kind in enumerate(kinds)]

    def lost(self, name: str, wait: float = 0) -> list[tuple[int, str]]:
        """The devices that no longer serve, each with the cause."""
        if not ray.is_initialized():
            raise DeviceLostError("the devices were lost, because this process has left their Ray")
        calls = self._jobs[name].serving
        return [(calls.index(call), _cause(call)) for call in ray.wait(calls, num_returns=len(calls), timeout=wait)[0]]

    def weed(self, name: str) -> None:
        """After the devices were told to stop: keep the actors that do so in good order, and end the others."""
        job, causes = self._jobs[name], dict(self.lost(name, _LEAVE_SECONDS))
        for k in list(job.actors):
            if causes.get(k) != _STOPPED:
                ray.kill(job.actors.pop(k))

    def stop(self, name: str) -> None:
        job = self._jobs.pop(name, _Job())
        if ray.is_initialized():  # or else these calls would start a new Ray
            with suppress(ValueError, ray.exceptions.RayError):  # they may be of an earlier connection
                for actor in job.actors.values():
                    ray.kill(actor)
                if job.group:
                    ray.util.remove_placement_group(job.group)


def _cause(call: Any) -> str:
    try:
        ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return f"it failed with {error.cause!r}"
    except ray.exceptions.RayError as error:
        return f"its process died ({type(error).__name__})"
    return _STOPPED


def start_private_ray(folder: str, devices: int) -> None:
    """The environment must be `private_ray.environment`, or Ray would reach beyond this host."""
    ray.init(
        address="local",
        include_dashboard=False,
        num_cpus=devices,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=80 << 20,
        log_to_driver=False,
        _temp_dir=folder,
    )
    with suppress(AttributeError):  # `init` has no switch for it. It reads every log ten times a second, for nobody
        node: Any = ray._private.worker._global_node
        node.kill_log_monitor(check_alive=False)


def stop_private_ray() -> None:
    ray.shutdown()
