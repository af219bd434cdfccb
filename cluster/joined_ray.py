"""A Ray that someone else runs: connecting to it, and reserving room on it. It is never shut down."""

import logging
import os
import socket
from dataclasses import dataclass
from typing import Any, ClassVar
from urllib.parse import urlsplit

import ray
from ray.util.placement_group import PlacementGroup

from sparcel.cluster.actors import Actors
from sparcel.cluster.forks import this_process
from sparcel.graph.errors import PlacementError
from sparcel.partition.quantities import format_bytes

_CONNECT_SECONDS, _SHRUNK_SECONDS = 5, 3


@dataclass(frozen=True)
class Place:
    """The node that a device is on."""

    ip: str
    node: str
    cores: int
    memory: int


class JoinedRay:
    _users: ClassVar[int] = 0  # of a connection that Sparcel made, and so must end

    def __init__(self, address: str | None) -> None:
        if ray.is_initialized():
            _check_same(address)
            self._owns = bool(JoinedRay._users)
        else:
            _connect(address or os.environ.get("RAY_ADDRESS") or "auto")
            self._owns = True
        JoinedRay._users += self._owns
        self.actors, self.ip, self._owner = Actors(), ray.util.get_node_ip_address(), this_process()

    def close(self) -> None:
        JoinedRay._users -= self._owns
        if self._owns and not JoinedRay._users and self._owner.is_here():
            ray.shutdown()  # which only disconnects, as this process did not start it

    def room(self, threads: int, memory: int | None) -> list[Place]:
        """A place for each device that the nodes would hold if they were idle."""
        return [
            place
            for place in sorted(_places().values(), key=self._order)
            for _ in range(min(place.cores // threads, place.memory // memory if memory else place.cores))
        ]

    def reserve(self, job: str, count: int, threads: int, memory: int | None, wait: float, shrink: bool) -> list[Place]:
        """A placement group for the job, and its devices' places. With `shrink`, it settles for what there is."""
        if not ray.is_initialized():  # any call would start a new Ray
            raise PlacementError("this process has left the Ray that the cluster is on; make a new cluster")
        bundle: dict[str, float] = {"CPU": threads, **({"memory": memory} if memory else {})}
        while not (group := _group([bundle] * count, wait)):
            free, room = int(ray.available_resources().get("CPU", 0)), len(self.room(threads, memory))
            fewer = min(count - 1, room, max(1, free // threads))
            if not shrink or fewer < 1:
                raise PlacementError(
                    f"{count} device(s) need {threads} CPU(s){f' and {format_bytes(memory)}' if memory else ''} each, "
                    f"and Ray found no room in {wait:g} s. Its nodes hold {room} such device(s) when idle, and have "
                    f"{free} CPU(s) and {format_bytes(ray.available_resources().get('memory', 0))} free now. "
                    "Ask for fewer, add nodes, or give Cluster.connect a longer wait="
                )
            count, wait = fewer, _SHRUNK_SECONDS
        nodes, places = ray.util.placement_group_table(group)["bundles_to_node_id"], _places(dead=True)
        bundles = sorted(nodes, key=lambda k: self._order(places[nodes[k]]))
        self.actors.assign(job, group, [(k, nodes[k]) for k in bundles])
        return [places[nodes[k]] for k in bundles]

    def _order(self, place: Place) -> tuple[Any, ...]:
        """Neighbours share a host, and the driver's comes first."""
        return place.ip != self.ip, place.ip, place.node


def _places(dead: bool = False) -> dict[str, Place]:
    return {
        node["NodeID"]: Place(
            node["NodeManagerAddress"],
            node["NodeID"],
            int(node["Resources"].get("CPU", 0)),
            int(node["Resources"].get("memory", 0)),
        )
        for node in ray.nodes()
        if node["Alive"] or dead
    }


def _group(bundles: list[dict[str, float]], wait: float) -> PlacementGroup | None:
    group, ready = ray.util.placement_group(bundles, strategy="PACK"), False
    try:
        ready = group.wait(wait)
    finally:
        if not ready:
            ray.util.remove_placement_group(group)
    return group if ready else None


def _connect(address: str) -> None:
    if address != "auto":
        try:  # Ray itself would go on trying for minutes
            socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
        except OSError as error:
            raise PlacementError(f"no Ray answers at {address!r}: {error}") from None
    elif os.environ.get("RAY_ADDRESS") == "local":
        raise PlacementError("RAY_ADDRESS is 'local', which names no running Ray; use Cluster.local")
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise PlacementError(f"cannot connect to Ray at {address!r}: {error}") from None


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise PlacementError(
        f'the address of a Ray is its head\'s "host:port", or "auto", not {address!r}. '
        "The script must run on one of its nodes; from elsewhere, send it there with `ray job submit`"
    )


def _check_same(address: str | None) -> None:
    if ray.util.client.ray.is_connected():
        raise PlacementError("devices cannot reach a Ray Client; send the script to the cluster with `ray job submit`")
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current):
        (host, port), (known, known_port) = _host_and_port(str(address)), _host_and_port(current)
        if port != known_port or host not in (known, "localhost", "127.0.0.1"):
            raise PlacementError(f"this process is connected to the Ray at {current!r}, so it cannot join {address!r}")
