"""Descriptions of devices and of the links between them. Hardware is a value passed to the planner."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sparcel.graph.errors import PlacementError

MAX_DEVICES = 4096
_CIPHER = 1.5  # `math_seconds` for a byte at each end of a network channel; both are bound by the vector units
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (k + 1)
    for k, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}


@dataclass(frozen=True)
class Device:
    """`memory` is what it may use, in bytes; `pid` is its process while a job runs."""

    name: str
    host: str = "localhost"
    memory: int | None = None
    kind: str = "cpu"
    threads: int = 1
    pid: int | None = None


@dataclass(frozen=True)
class Host:
    """The rates of one thread on a machine. With no count of `cores`, every device has its own."""

    cores: int | None = None
    flops: float = 7e10  # in a float32 matrix product
    bandwidth: float = 1e10  # bytes read or written a second, in arrays too large for the cache
    cache_bandwidth: float = 2.2e10  # and in those that fit
    row_seconds: float = 1.2e-8  # to find one row by its id
    miss_seconds: float = 4e-8  # to reach one row of a table too large for the cache
    math_seconds: float = 1e-9  # for one element of a function such as exp
    op_seconds: float = 3e-6  # to start any op


@dataclass(frozen=True)
class Link:
    latency: float  # seconds on the way
    bandwidth: float  # bytes a second; between hosts, through one network card
    overhead: float  # seconds for which a message keeps each end busy


@dataclass(frozen=True)
class Hardware:
    """`hosts` need not list a host that has the default rates. The driver is on the first device's host."""

    devices: tuple[Device, ...]
    hosts: Mapping[str, Host] = field(default_factory=dict)
    within_host: Link = Link(1e-5, 1e10, 1e-5)
    between_hosts: Link = Link(1e-4, 1e9, 3e-5)
    driver_seconds: float = 6e-5  # to take a batch apart and hand back a result

    def host(self, device: int) -> Host:
        return self.hosts.get(self.devices[device].host, _DEFAULT_HOST)

    def threads(self, device: int) -> int:
        """Those of its threads that can run at once."""
        return min(self.devices[device].threads, self.host(device).cores or self.devices[device].threads)

    def link(self, source: int, target: int) -> Link:
        return self.within_host if self.devices[source].host == self.devices[target].host else self.between_hosts

    def cipher_seconds(self, device: int, peer: int) -> float:
        """For how long each byte to or from `peer` keeps a core of this device's host busy with encryption."""
        return _CIPHER * self.host(device).math_seconds * (self.devices[device].host != self.devices[peer].host)

    def spares_a_core(self, busy: Iterable[int]) -> bool:
        """Whether the driver has a core of its own while these devices work."""
        near = (self.devices[k].threads for k in busy if self.devices[k].host == self.devices[0].host)
        return sum(near) < (self.host(0).cores or math.inf)


_DEFAULT_HOST = Host()


def uniform(count: int, memory: int | str | None = None) -> Hardware:
    """`count` equal devices on one host."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MAX_DEVICES:
        raise PlacementError(f"devices must be a Cluster or a count from 1 to {MAX_DEVICES}, not {count!r}")
    return Hardware(tuple(Device(f"cpu:{k}", memory=parse_bytes(memory)) for k in range(count)))


def parse_bytes(size: float | str | None) -> int | None:
    if size is None:
        return None
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) *([a-z]*)", str(size).strip().lower())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise PlacementError(f'memory is a positive number of bytes or a size such as "2GiB", not {size!r}')
    return int(float(match[1]) * _UNITS[match[2]])
