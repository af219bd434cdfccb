"""Ray's part: start an actor for each device, watch it, and end it. Only this module imports Ray."""

import os
from collections.abc import Sequence
from typing import Any

import ray

from sparcel.graph.errors import DeviceLostError

_START_SECONDS = 180


class SparcelDevice:
    """Its work arrives on channels, inside one call to `serve` that lasts as long as the job."""

    def open(self, host: str, secret: bytes, ip: str | None, threads: int, spin: float) -> tuple[int, Sequence[Any]]:
        from sparcel.runtime import process, socket_mailbox, worker  # noqa: F401 (loading the kernels takes a while)

        process.dedicate(threads)
        self._mailbox = socket_mailbox.SocketMailbox(host, secret, ip, spin=spin)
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

    def start(self, job: str, settings: Sequence[dict[str, Any]]) -> list[Any]:
        """Each device's pid and address."""
        # A restarted actor or a retried call could apply an update twice.
        device = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(SparcelDevice)
        actors: list[Any] = [device.remote() for _ in settings]
        self._actors[job] = actors
        try:
            return ray.get(
                [a.open.remote(**mine) for a, mine in zip(actors, settings, strict=True)], timeout=_START_SECONDS
            )
        except ray.exceptions.RayError as error:
            self.stop(job)
            raise DeviceLostError(f"the devices did not start: {error}") from None

    def serve(self, job: str, peers: Sequence[Sequence[Any]]) -> None:
        self._serving[job] = [actor.serve.remote(k, peers) for k, actor in enumerate(self._actors[job])]

    def lost(self, job: str) -> list[tuple[int, str]]:
        calls = self._serving[job]
        return [(calls.index(call), _cause(call)) for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]]

    def stop(self, job: str) -> None:
        self._serving.pop(job, None)
        for actor in self._actors.pop(job, ()):
            ray.kill(actor)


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
