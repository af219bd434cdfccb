"""Blocks of memory that one process writes and one other reads.

The memory is an anonymous file whose descriptor is handed over, so it has no name to leave behind and does not
count against /dev/shm. The byte before a block says that it is in use, until the reader's last view dies.
"""

import mmap
import os
import tempfile
from bisect import insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparcel.runtime.wire import ALIGNMENT

_SEGMENT_BYTES = 64 << 20  # only the pages that get written take memory
_BYTE = np.dtype(np.uint8)
Place = tuple[int, int, int]  # a block's segment, offset and size


class _Block(NamedTuple):
    capacity: int
    segment: int
    offset: int


class BlockWriter:
    def __init__(self) -> None:
        self._segments: list[mmap.mmap] = []
        self._blocks: list[_Block] = []  # the smallest first
        self._used = 0

    def take(self, size: int) -> tuple[Place, np.ndarray, int | None]:
        """A block that is not in use, its memory, and the descriptor to hand over if it starts a new segment."""
        descriptor = None
        for capacity, number, offset in self._blocks:
            if capacity >= size and not self._segments[number][offset - 1]:
                break
        else:
            capacity = -(-(size + size // 4) // ALIGNMENT) * ALIGNMENT  # sizes that depend on data vary a little
            if not self._segments or self._used + ALIGNMENT + capacity > len(self._segments[-1]):
                descriptor = anonymous_file(max(_SEGMENT_BYTES, ALIGNMENT + capacity))
                self._segments.append(mmap.mmap(descriptor, 0))
                self._used = 0
            number, offset = len(self._segments) - 1, self._used + ALIGNMENT
            self._used = offset + capacity
            insort(self._blocks, _Block(capacity, number, offset))
        self._segments[number][offset - 1] = 1
        return (number, offset, size), np.ndarray(size, _BYTE, self._segments[number], offset), descriptor


class BlockReader:
    def __init__(self) -> None:
        self._segments: list[mmap.mmap] = []

    def attach(self, descriptor: int) -> None:
        self._segments.append(mmap.mmap(descriptor, 0))
        os.close(descriptor)

    def borrow(self, number: int, offset: int, size: int) -> np.ndarray:
        """To be used only as the buffer of other arrays."""
        loan = _Loan(size, _BYTE, self._segments[number], offset)
        loan.segment, loan.offset, loan.reader = self._segments[number], offset, os.getpid()
        return loan


class _Loan(np.ndarray):
    """The base of every view of one block."""

    __slots__ = ("offset", "reader", "segment")
    offset: int
    reader: int
    segment: mmap.mmap

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:  # at exit, the module's names may be gone
        if self.reader == getpid():  # a forked child drops its copy while the parent still reads
            self.segment[self.offset - 1] = 0


def anonymous_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("sparcel")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor
