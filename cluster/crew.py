"""The running devices of one job, as the driver sees them; and those that are threads of this process."""

import os
import queue
import threading
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from sparcel.graph.errors import SparcelError
from sparcel.partition.devices import Hardware
from sparcel.runtime.mailbox import DRIVER, Mailbox, Message, ThreadMailbox


class Crew(Protocol):
    hardware: Hardware
    mailbox: Mailbox
    pids: Sequence[int]

    def lost(self) -> dict[int, str]:
        """The devices that have died, each with the cause."""

    def stop(self) -> None: ...


class Dismissed:
    """The mailbox of a crew that has been stopped."""

    def send(self, *_: Any, **__: Any) -> NoReturn:
        raise SparcelError("this job's cluster is closed, and its devices are gone")

    poll = send

    def close(self) -> None:
        pass


class ThreadCrew:
    def __init__(self, hardware: Hardware) -> None:
        from sparcel.runtime.worker import Worker

        self.hardware, count = hardware, len(hardware.devices)
        queues = [queue.SimpleQueue[Message]() for _ in range(count + 1)]
        self.mailbox: Mailbox = ThreadMailbox(DRIVER, queues)
        self.pids: Sequence[int] = [os.getpid()] * count
        workers = [Worker(k, ThreadMailbox(k, queues), device.kind) for k, device in enumerate(hardware.devices)]
        self._threads = [threading.Thread(target=w.serve, name=f"cpu:{k}", daemon=True) for k, w in enumerate(workers)]
        for thread in self._threads:
            thread.start()

    def lost(self) -> dict[int, str]:
        return {k: "its thread ended" for k, thread in enumerate(self._threads) if not thread.is_alive()}

    def stop(self) -> None:
        for device in range(len(self._threads)):
            self.mailbox.send(device, ("stop",))
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(timeout=10)
