"""How a value lies across the duplicates of a graph: whole, split or partial."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Lane:
    """One duplicate's place: a prefix for its nodes, and the devices that they may go to."""

    name: str
    devices: tuple[int, ...]
    replica: int  # whose copies of whole values it reads
    wave: int = 0  # its micro-batch


@dataclass(frozen=True, eq=False)
class Lanes:
    """Compared by identity, as there are few of these and they are compared often."""

    all: tuple[Lane, ...]


@dataclass(frozen=True)
class Partition:
    """For each lane, the range of positions along an axis that it holds.

    Where sizes depend on data there are no ranges: the pieces are runs, in order, and `key` names what decides them.
    An axis of several `blocks`, such as two batches joined, is cut in the same way within each block.
    """

    lanes: Lanes
    ranges: tuple[range, ...] | None = None
    key: Hashable = None
    blocks: int = 1

    @classmethod
    def runs(cls, lanes: Lanes, size: int) -> Partition:
        count = len(lanes.all)
        stops = accumulate((size // count + (k < size % count) for k in range(count)), initial=0)
        return cls(lanes, tuple(range(start, stop) for start, stop in pairwise(stops)))

    @classmethod
    def cyclic(cls, lanes: Lanes, size: int) -> Partition:
        count = len(lanes.all)
        return cls(lanes, tuple(range(k, size, count) for k in range(count)), CYCLIC)

    @property
    def is_regular(self) -> bool:
        """Whether each block is cut into runs of fixed sizes."""
        return self.ranges is not None and self.key != CYCLIC

    @property
    def block_size(self) -> int:
        return sum(map(len, self.ranges or ()))

    def count_before(self, piece: int, position: int) -> int:
        """How many of a lane's entries stand before a position on the axis."""
        part = (self.ranges or ())[piece]
        blocks, rest = divmod(position, self.block_size or 1)
        return blocks * len(part) + len(range(part.start, min(part.stop, rest), part.step))

    def sliced(self, start: int, stop: int) -> Partition | None:
        """How a slice of the axis lies, if it is as evenly spread: any of a table's rows, or whole blocks."""
        if self.ranges is None or start >= stop:
            return None
        if self.key == CYCLIC:
            return replace(
                self, ranges=tuple(range((p.start - start) % p.step, stop - start, p.step) for p in self.ranges)
            )
        if start % self.block_size or stop % self.block_size:
            return None
        return replace(self, blocks=(stop - start) // self.block_size)

    def resized(self, old: int | None, new: int | None) -> Partition | None:
        """The same cut of an axis that a reshape merged or divided, if it falls on whole entries."""
        if old == new:
            return self
        if not old or not new or self.ranges is None or self.key == CYCLIC or self.blocks > 1:
            return None
        if any(piece.stop * new % old for piece in self.ranges):
            return None
        return replace(self, ranges=tuple(range(p.start * new // old, p.stop * new // old) for p in self.ranges))


CYCLIC = "cyclic"


@dataclass(frozen=True)
class Split:
    axis: int
    partition: Partition

    @property
    def lanes(self) -> Lanes:
        return self.partition.lanes


@dataclass(frozen=True)
class Partial:
    """Each lane holds a value of the full shape, and the element-wise op `reducer` combines them."""

    lanes: Lanes
    reducer: str = "Add"


WHOLE = None
Distribution = Split | Partial | None
