"""How a cluster's actors are run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

from sparcel.graph.errors import PlacementError

_MOST_THREADS, _MOST_SECONDS = 1024, 1_000_000  # ZeroMQ counts milliseconds in 31 bits


@dataclass(frozen=True)
class Options:
    threads: int = 1
    timeout: float = 60
    ports: tuple[int, int] | None = None
    wait: float = 10

    def __post_init__(self) -> None:
        if type(self.threads) is not int or not 1 <= self.threads <= _MOST_THREADS:
            raise PlacementError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {self.threads!r}")
        for name, seconds in (("timeout", self.timeout), ("wait", self.wait)):
            if not isinstance(seconds, Real) or not 1 <= seconds <= _MOST_SECONDS:
                raise PlacementError(f"{name} must be from 1 to {_MOST_SECONDS:,} seconds, not {seconds!r}")
        match self.ports:
            case None:
                pass
            case int(first), int(last) if 0 < first <= last < 65536 and not isinstance(self.ports, range):
                pass
            case _:
                raise PlacementError(f"ports must be the first and the last, like (20000, 20099), not {self.ports!r}")


def cores() -> int:
    """How many this process may use, in a container too."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, max(1, quota // period))
    return count
