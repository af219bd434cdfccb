"""Ray's part: start an actor for each device, watch it, and end it."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sparcel.cluster.options import cores
from sparcel.graph.errors import DeviceLostError, PlacementError

_START_SECONDS, _SPIN_SECONDS = 240, 0.002


class SparcelDevice:
    """Its work arrives on channels, inside one call to `serve` that lasts as long as the job."""

    def open(self, threads: int, sharing: int, channels: dict[str, Any]) -> tuple[int, Sequence[Any]]:
        """`sharing` devices are on this machine. They wait awake only if each has a core."""
        from sparcel.runtime import process, socket_mailbox, worker  # noqa: F401 (loading the kernels takes a while)

        process.dedicate(threads)
        self._mailbox = socket_mailbox.SocketMailbox(**channels, spin=_SPIN_SECONDS if sharing <= cores() else 0)
        return os.getpid(), tuple(self._mailbox.address)

    def serve(self, number: int, peers: Sequence[Sequence[Any]]) -> None:
        from sparcel.runtime.worker import Worker

        self._mailbox.meet(peers)
        Worker(number, self._mailbox).serve()


class Actors:
    """The actors of each job, on the Ray that this process is connected to. Arguments and results are plain values."""

    def __init__(self) -> None:
        self._actors: dict[str, list[Any]] = {}
        self._serving: dict[str, list[Any]] = {}
        self._groups: dict[str, tuple[Any, Sequence[tuple[int, str]]]] = {}

    def assign(self, job: str, group: Any, bundles: Sequence[tuple[int, str]]) -> None:
        """The job's devices will go in these bundles of a placement group, each given with its node."""
        self._groups[job] = (group, bundles)

    def start(self, job: str, settings: Sequence[Sequence[Any]]) -> list[Any]:
        """Each device's pid and address."""
        # A restarted actor or a retried call could apply an update twice.
        device: Any = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(SparcelDevice)
        group, bundles = self._groups.get(job, (None, ()))
        strategies: list[Any] = [PlacementGroupSchedulingStrategy(group, k) for k, _ in bundles]
        actors = self._actors[job] = [
            device.options(scheduling_strategy=where).remote() for where in strategies or [None] * len(settings)
        ]
        calls = [actor.open.remote(*mine) for actor, mine in zip(actors, settings, strict=True)]
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            try:
                return ray.get(calls, timeout=1)
            except ray.exceptions.GetTimeoutError:
                if bundles and not {node for _, node in bundles} <= {n["NodeID"] for n in ray.nodes() if n["Alive"]}:
                    raise DeviceLostError("a host was lost while the devices started") from None
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), PlacementError):
                    raise cause from None
                raise DeviceLostError(f"the devices did not start (every node needs Sparcel): {error}") from None
        raise DeviceLostError(f"the devices did not start in {_START_SECONDS} s")

    def serve(self, job: str, peers: Sequence[Sequence[Any]]) -> None:
        self._serving[job] = [actor.serve.remote(k, peers) for k, actor in enumerate(self._actors[job])]

    def lost(self, job: str) -> list[tuple[int, str]]:
        if not ray.is_initialized():
            raise DeviceLostError("the devices were lost, because this process has left their Ray")
        calls = self._serving[job]
        return [(calls.index(call), _cause(call)) for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]]

    def stop(self, job: str) -> None:
        self._serving.pop(job, None)
        actors, (group, _) = self._actors.pop(job, ()), self._groups.pop(job, (None, ()))
        if ray.is_initialized():  # or else these calls would start a new Ray
            with suppress(ValueError, ray.exceptions.RayError):  # they may be of an earlier connection
                for actor in actors:
                    ray.kill(actor)
                if group:
                    ray.util.remove_placement_group(group)


def _cause(call: Any) -> str:
    try:
        ray.get(call)
    except ray.exceptions.RayTaskError as error:
        return f"it failed with {error.cause!r}"
    except ray.exceptions.RayError as error:
        return f"its process died ({type(error).__name__})"
    return "it stopped"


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


def stop_private_ray() -> None:
    ray.shutdown()
