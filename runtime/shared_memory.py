"""Blocks of memory that one process writes and one other reads.

The memory is an anonymous file whose descriptor is handed over, so it has no name to leave behind and does not
count against /dev/shm. A block's first byte says that it is in use; the reader clears it when its last view dies.
"""

import mmap
import os
import tempfile
from dataclasses import dataclass

import numpy as np

from sparcel.runtime.wire import ALIGNMENT

_SEGMENT_BYTES = 64 << 20  # only the pages that get written take memory


@dataclass(frozen=True)
class Block:
    segment: int
    offset: int
    capacity: int


class BlockWriter:
    def __init__(self) -> None:
        self._segments: list[mmap.mmap] = []
        self._blocks: list[Block] = []  # the smallest first
        self._used = 0

    def take(self, size: int) -> tuple[Block, np.ndarray, int | None]:
        """A block that is not in use, its memory, and the descriptor to hand over if it starts a new segment."""
        free = (b for b in self._blocks if b.capacity >= size and not self._segments[b.segment][b.offset])
        block, descriptor = next(free, None), None
        if block is None:
            capacity = -(-(size + size // 4) // ALIGNMENT) * ALIGNMENT  # sizes that depend on data vary a little
            if not self._segments or self._used + ALIGNMENT + capacity > len(self._segments[-1]):
                descriptor = _anonymous_file(max(_SEGMENT_BYTES, ALIGNMENT + capacity))
                self._segments.append(mmap.mmap(descriptor, 0))
                self._used = 0
            block = Block(len(self._segments) - 1, self._used, capacity)
            self._used += ALIGNMENT + capacity
            self._blocks = sorted([*self._blocks, block], key=lambda b: b.capacity)
        segment = self._segments[block.segment]
        segment[block.offset] = 1
        return block, np.frombuffer(segment, np.uint8, size, block.offset + ALIGNMENT), descriptor


class BlockReader:
    def __init__(self) -> None:
        self._segments: list[tuple[mmap.mmap, int]] = []

    def attach(self, descriptor: int) -> None:
        segment = mmap.mmap(descriptor, 0)
        os.close(descriptor)
        self._segments.append((segment, np.frombuffer(segment, np.uint8).ctypes.data))

    def borrow(self, segment: int, offset: int, size: int) -> np.ndarray:
        return np.asarray(_Loan(*self._segments[segment], offset, size))


class _Loan:
    """The base of every view of one block."""

    __slots__ = ("__array_interface__", "_offset", "_segment")

    def __init__(self, segment: mmap.mmap, address: int, offset: int, size: int) -> None:
        self._segment, self._offset = segment, offset
        data = (address + offset + ALIGNMENT, False)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}

    def __del__(self) -> None:
        self._segment[self._offset] = 0


def _anonymous_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("sparcel")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor
