"""A set of devices that serves one job after another."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from sparcel.cluster.actor_crew import ActorCrew
from sparcel.cluster.crew import Crew, Dismissed, ThreadCrew
from sparcel.cluster.options import Options, cores
from sparcel.cluster.providers import JoinedProvider, LocalProvider, Provider
from sparcel.graph.errors import DeviceLostError, PlacementError, SparcelError
from sparcel.partition.description import read_description, with_rates
from sparcel.partition.devices import Device, Hardware, Host, uniform

File = str | os.PathLike[str]


class Cluster:
    """Make one with `local`, `connect`, `inline` or `from_file`.

    `memory` is what a device may use: bytes, or a size such as "2GiB". `threads` is how many its matrix products use.
    A device that is stopped or cut off for `timeout` seconds is lost. `rates` is a description to take speeds from.
    """

    def __init__(self, hardware: Hardware, kind: str, provider: Provider | None = None) -> None:
        self._hardware, self._kind, self._provider = hardware, kind, provider
        self._runs = kind != "from_file"
        self._crews: list[Crew] = []
        self._parent: Cluster | None = None
        self._release = weakref.finalize(self, provider.close if provider else lambda: None)

    @classmethod
    def local(
        cls,
        n: int,
        memory: int | str | None = None,
        *,
        hosts: int = 1,
        threads: int | None = None,
        timeout: float = Options.timeout,
        ports: tuple[int, int] | None = None,
        rates: File | None = None,
    ) -> Cluster:
        """`n` actors on a private Ray, sharing the cores. With `hosts`, they talk as if on that many, over loopback."""
        hardware = uniform(n, memory)
        options = Options(max(1, cores() // n) if threads is None else threads, timeout, ports)
        if hosts not in range(1, n + 1):
            raise PlacementError(f"hosts must be from 1 to the number of devices, {n}; got {hosts!r}")
        names = [f"localhost-{k * int(hosts) // n}" if hosts > 1 else "localhost" for k in range(n)]
        devices = tuple(replace(d, host=names[k], threads=options.threads) for k, d in enumerate(hardware.devices))
        hardware = Hardware(devices, dict.fromkeys(names, Host(cores=max(1, cores() // int(hosts)))))
        return cls(with_rates(hardware, rates) if rates else hardware, "local", LocalProvider(options))

    @classmethod
    def connect(
        cls,
        address: str | None,
        n: int,
        memory: int | str | None = None,
        *,
        threads: int = 1,
        timeout: float = Options.timeout,
        ports: tuple[int, int] | None = None,
        wait: float = Options.wait,
        rates: File | None = None,
    ) -> Cluster:
        """`n` actors for each job on a running Ray: `"host:port"`, or `"auto"`. A job waits `wait` seconds for room.

        Hosts talk on ports from the range `ports`, both ends included.
        """
        hardware = uniform(n, memory)
        provider = JoinedProvider(address, Options(threads, timeout, ports, wait), rates)
        cluster = cls(hardware, "connect", provider)
        cluster._hardware = provider.foresee(hardware)
        return cluster

    @classmethod
    def inline(cls, n: int, memory: int | str | None = None) -> Cluster:
        """`n` threads of this process, running the same programs as actors would."""
        return cls(uniform(n, memory), "inline")

    @classmethod
    def from_file(cls, path: File) -> Cluster:
        """The cluster that a file describes. It serves for planning, and runs nothing."""
        return cls(read_description(path), "from_file")

    @property
    def devices(self) -> Sequence[Device]:
        """Those of the newest running job, if there is one."""
        if not self._crews:
            return list(self._hardware.devices)
        crew = self._crews[-1]
        return [replace(device, pid=pid) for device, pid in zip(crew.hardware.devices, crew.pids, strict=True)]

    def close(self) -> None:
        """Stop every job on it. A Ray that Sparcel did not start goes on running."""
        for crew in list(self._crews):
            self._dismiss(crew)
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Cluster.{self._kind} of {len(self._hardware.devices)} device(s)>"

    def _first(self, n: int) -> Cluster:
        """The first `n` devices, on the same Ray. Closing it leaves this one open."""
        part = Cluster(replace(self._hardware, devices=self._hardware.devices[:n]), self._kind)
        part._provider, part._parent = self._provider, self
        return part

    def _hire(self, shrink: bool = False) -> Crew:
        """Start the devices for one job; with `shrink`, as many of them as there is room for."""
        if not self._release.alive or (self._parent and not self._parent._release.alive):
            raise SparcelError("this cluster is closed; make a new one")
        if not self._runs:
            raise PlacementError("a cluster from a file serves for planning only; run on Cluster.local or .connect")
        crew = self._provider.hire(self._hardware, shrink) if self._provider else ThreadCrew(self._hardware)
        self._crews.append(crew)
        return crew

    def _replace(self, crew: Crew) -> Crew:
        """Devices that hold nothing, in place of these. They are fewer if a host is gone and there is no other room."""
        if isinstance(crew, ActorCrew) and crew in self._crews:
            try:
                crew.renew()
                return crew
            except DeviceLostError:
                pass
            except BaseException:
                self._dismiss(crew)
                raise
        self._dismiss(crew)
        return self._hire(shrink=True)

    def _dismiss(self, crew: Crew) -> None:
        if crew in self._crews:
            self._crews.remove(crew)
            crew.stop()
            crew.mailbox = Dismissed()


def as_cluster(devices: int | Cluster | None) -> Cluster:
    """No devices means one, in this process. A count means the user's Ray, if they have one. Nothing is started."""
    if devices is None:
        return Cluster.inline(1)
    if isinstance(devices, Cluster):
        return devices
    ray = sys.modules.get("ray")
    if (ray and ray.is_initialized()) or os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
        return Cluster(uniform(devices), "connect", JoinedProvider(None, Options(), None))
    return Cluster.local(devices)
