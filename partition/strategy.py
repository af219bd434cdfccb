"""What the user leaves to the planner, and what the planner decides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from sparcel.graph.errors import PlacementError

LAYOUTS = ("single", "mirrored", "rows")
MAX_PIECES = 4096


@dataclass(frozen=True)
class Strategy:
    """Choices taken out of the planner's hands. `layouts` maps `fnmatch` patterns of paths; the first match wins."""

    replicas: int | None = None
    microbatches: int = 1
    layouts: Mapping[str, str] | None = None
    objective: Literal["latency", "throughput"] = "latency"

    def __post_init__(self) -> None:
        counts = {"replicas": 1 if self.replicas is None else self.replicas, "microbatches": self.microbatches}
        for name, count in counts.items():
            if not hasattr(count, "__index__") or count < 1:
                raise PlacementError(f"{name} must be a whole number of at least 1, not {count!r}")
        if counts["replicas"] * self.microbatches > MAX_PIECES:
            raise PlacementError(f"replicas times microbatches may be at most {MAX_PIECES}")
        if not isinstance(self.layouts or {}, Mapping):
            raise PlacementError(f'layouts maps paths to layouts, as in {{"*": "rows"}}; got {self.layouts!r}')
        for pattern, layout in (self.layouts or {}).items():
            if layout not in LAYOUTS:
                raise PlacementError(f"the layout for {pattern!r} is {layout!r}; choose from {', '.join(LAYOUTS)}")
        if self.objective not in ("latency", "throughput"):
            raise PlacementError(f"the objective is 'latency' or 'throughput', not {self.objective!r}")


class Inherited(Strategy):
    """What the planner chose for the job that wrote a checkpoint."""


def matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern)


def check_patterns(strategy: Strategy, paths: Collection[str]) -> None:
    """A pattern that matches nothing is most likely misspelt."""
    if not isinstance(strategy, Strategy):
        raise PlacementError(f"strategy takes an sp.Strategy, not a {type(strategy).__name__}")
    for pattern in strategy.layouts or {}:
        if pattern != "*" and not any(matches(path, pattern) for path in paths):
            raise PlacementError(
                f"the layout pattern {pattern!r} matches no variable; the paths are {list(paths)[:20]}"
            )


@dataclass(frozen=True)
class Home:
    """Where a variable lives: its one device, a device for each copy, or a device for each shard."""

    layout: str
    devices: tuple[int, ...]

    @property
    def shards(self) -> int:
        return len(self.devices) if self.layout == "rows" else 1


@dataclass(frozen=True)
class Candidate:
    """One way to distribute a graph. The batch is cut into `pieces`; piece `p` goes to replica `p % replicas`."""

    devices: int  # replicas and shards are dealt to the first so many
    replicas: int
    pieces: int
    layouts: Mapping[str, str]  # for every variable
