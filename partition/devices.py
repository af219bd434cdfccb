"""Descriptions of devices and of the links between them. Hardware is a value passed to the planner."""

import re
from dataclasses import dataclass

from sparcel.graph.errors import PlacementError

MAX_DEVICES = 4096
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
class Link:
    latency: float  # seconds
    bandwidth: float  # bytes a second


@dataclass(frozen=True)
class Hardware:
    devices: tuple[Device, ...]
    flops: float = 5e10  # in a matrix product, on one thread
    bandwidth: float = 1.5e10  # bytes read or written a second
    row_seconds: float = 2e-8  # to reach one row of a table
    op_seconds: float = 2e-6  # to start any op
    within_host: Link = Link(2e-5, 1e10)
    between_hosts: Link = Link(2e-4, 4e8)

    def link(self, source: int, target: int) -> Link:
        return self.within_host if self.devices[source].host == self.devices[target].host else self.between_hosts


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


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
