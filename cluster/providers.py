"""Where actors come from: a private Ray, or one that the user runs."""

import os
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from sparcel.cluster.actor_crew import ActorCrew
from sparcel.cluster.crew import Crew
from sparcel.cluster.options import Options
from sparcel.cluster.private_ray import PrivateRay
from sparcel.partition.description import with_rates
from sparcel.partition.devices import Hardware, Host

if TYPE_CHECKING:
    from sparcel.cluster.joined_ray import JoinedRay, Place


class Provider(Protocol):
    def hire(self, hardware: Hardware, shrink: bool) -> Crew: ...
    def close(self) -> None: ...


class LocalProvider:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._ray: PrivateRay | None = None

    def hire(self, hardware: Hardware, shrink: bool) -> Crew:
        if self._ray is None or not self._ray.alive():
            self.close()
            self._ray = PrivateRay.started(len(hardware.devices))
        ips = {device.host: "127.0.0.1" for device in hardware.devices}
        return ActorCrew(self._ray.call, secrets.token_hex(8), hardware, hardware.devices[0].host, ips, self._options)

    def close(self) -> None:
        if self._ray:
            self._ray.close()
            self._ray = None


class JoinedProvider:
    """It connects when it is first used."""

    def __init__(self, address: str | None, options: Options, rates: str | os.PathLike[str] | None) -> None:
        self._address, self._options, self._rates = address, options, rates
        self._ray: JoinedRay | None = None
        self._memory: int | None = None  # as the user gave it

    def foresee(self, hardware: Hardware) -> Hardware:
        """The devices as they would lie on the cluster if it were idle. If it is too small, they are left unplaced."""
        self._memory = hardware.devices[0].memory
        places = self._joined().room(self._options.threads, self._memory)[: len(hardware.devices)]
        return self._placed(hardware, places) if len(places) == len(hardware.devices) else hardware

    def hire(self, hardware: Hardware, shrink: bool) -> Crew:
        ray, job, options = self._joined(), secrets.token_hex(8), self._options

        def call(method: str, *arguments: Any) -> Any:
            return getattr(ray.actors, method)(*arguments)

        places = ray.reserve(job, len(hardware.devices), options.threads, self._memory, options.wait, shrink)
        try:
            ips = {ip: ip for ip in [ray.ip, *(place.ip for place in places)]}
            return ActorCrew(call, job, self._placed(hardware, places), ray.ip, ips, options)
        except BaseException:
            ray.actors.stop(job)
            raise

    def close(self) -> None:
        if self._ray:
            self._ray.close()
            self._ray = None

    def _joined(self) -> "JoinedRay":
        from sparcel.cluster.joined_ray import JoinedRay

        self._ray = self._ray or JoinedRay(self._address)
        return self._ray

    def _placed(self, hardware: Hardware, places: Sequence["Place"]) -> Hardware:
        """Unless the user said otherwise, the devices on a node share what Ray counts as its memory."""
        sharing = Counter(place.node for place in places)
        devices = tuple(
            replace(
                device,
                host=place.ip,
                threads=self._options.threads,
                memory=self._memory or place.memory // sharing[place.node] or None,
            )
            for device, place in zip(hardware.devices, places, strict=False)
        )
        placed = Hardware(devices, {place.ip: Host(cores=place.cores) for place in places})
        return with_rates(placed, self._rates) if self._rates else placed
