"""How devices and the driver reach each other. A message is a header of plain values, and some arrays."""

import queue
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

DRIVER = -1  # its number among the peers; devices count from 0
CUT = "cut"  # a mailbox that can no longer reach a peer yields the header (CUT, peer, cause)
Message = tuple[Sequence[Any], Sequence[np.ndarray]]


class Mailbox(Protocol):
    def send(self, peer: int, header: Sequence[Any], arrays: Sequence[Any] = ()) -> None:
        """Never blocks, and is done with the arrays on return. Messages to one peer arrive in order."""

    def poll(self, timeout: float, spin: bool = True) -> list[Message]:
        """What has arrived, after waiting at most `timeout` seconds for something: at first awake, if `spin`."""

    def close(self) -> None: ...


class ThreadMailbox:
    """Between threads of one process. `queues` holds one for each device, and the driver's last."""

    def __init__(self, number: int, queues: Sequence[queue.SimpleQueue[Message]]) -> None:
        self._inbox, self._queues = queues[number], queues

    def send(self, peer: int, header: Sequence[Any], arrays: Sequence[Any] = ()) -> None:
        self._queues[peer].put((header, [np.array(array, order="C") for array in arrays]))

    def poll(self, timeout: float, spin: bool = True) -> list[Message]:
        try:
            first = self._inbox.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._inbox.get() for _ in range(self._inbox.qsize()))]

    def close(self) -> None:
        pass
