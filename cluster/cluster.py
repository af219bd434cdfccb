"""A set of devices that serves one job after another."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from sparcel.cluster.actor_crew import ActorCrew
from sparcel.cluster.crew import Crew, ThreadCrew
from sparcel.cluster.private_ray import PrivateRay
from sparcel.graph.errors import PlacementError, SparcelError
from sparcel.partition.devices import Device, Hardware, uniform


class Cluster:
    """Make one with `local` or `inline`. `memory` is what a device may use: bytes, or a size such as "2GiB"."""

    def __init__(self, hardware: Hardware, kind: str) -> None:
        self._hardware, self._kind = hardware, kind
        self._ray: PrivateRay | None = None
        self._crews: list[Crew] = []
        self._stop_ray: weakref.finalize | None = None
        self._closed = False

    @classmethod
    def local(cls, n: int, memory: int | str | None = None, *, hosts: int = 1) -> Cluster:
        """`n` actors on a private Ray. With `hosts`, they are dealt to that many, which talk over loopback."""
        hardware = uniform(n, memory)
        if hosts not in range(1, n + 1):
            raise PlacementError(f"hosts must be from 1 to the number of devices, {n}; got {hosts!r}")
        if hosts > 1:
            spread = (replace(device, host=f"localhost-{k * hosts // n}") for k, device in enumerate(hardware.devices))
            hardware = replace(hardware, devices=tuple(spread))
        return cls(hardware, "local")

    @classmethod
    def inline(cls, n: int, memory: int | str | None = None) -> Cluster:
        """`n` threads of this process, running the same programs as actors would."""
        return cls(uniform(n, memory), "inline")

    @property
    def devices(self) -> Sequence[Device]:
        if not self._crews:
            return list(self._hardware.devices)
        return [
            replace(device, pid=pid) for device, pid in zip(self._hardware.devices, self._crews[-1].pids, strict=True)
        ]

    def close(self) -> None:
        self._closed = True
        for crew in list(self._crews):
            self._dismiss(crew)
        if self._stop_ray:
            self._stop_ray()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cluster.{self._kind}({len(self._hardware.devices)})"

    def _hire(self) -> Crew:
        """Start the devices for one job."""
        if self._closed:
            raise SparcelError("this cluster is closed; make a new one")
        devices = self._hardware.devices
        if self._kind == "inline":
            self._crews.append(ThreadCrew(len(devices)))
        else:
            if self._ray is None:
                self._ray = PrivateRay(len(devices))
                self._stop_ray = weakref.finalize(self, self._ray.close)
            self._crews.append(ActorCrew(self._ray.call, devices))
        return self._crews[-1]

    def _dismiss(self, crew: Crew) -> None:
        if crew in self._crews:
            self._crews.remove(crew)
            crew.stop()


def as_cluster(devices: int | Cluster | None) -> Cluster:
    """No devices means one, in this process."""
    if devices is None:
        return Cluster.inline(1)
    return devices if isinstance(devices, Cluster) else Cluster.local(devices)
