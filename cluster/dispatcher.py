"""The driver's side of the workers' protocol: tickets out, answers in, and an eye on who is alive."""

import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.forks import Owner
from sparcel.cluster.interrupts import Shield
from sparcel.graph.errors import DeviceLostError, SparcelError, StepError
from sparcel.runtime.mailbox import CUT

Work = Mapping[int, tuple[Sequence[Any], Sequence[Any]]]  # each device's arguments and arrays
_POLL_SECONDS, _WATCH_SECONDS = 0.05, 0.25


class _Task:
    def __init__(self, devices: Collection[int]) -> None:
        self.devices = devices
        self.answers: dict[int, Sequence[np.ndarray]] = {}
        self.failure: str | None = None


class Dispatcher:
    """Only the `owner`, if there is one, may give it work."""

    def __init__(self, cluster: Cluster, owner: Owner | None = None) -> None:
        self._cluster, self.shield, self._owner = cluster, Shield(), owner
        self.crew = cluster._hire()
        self.names = [device.name for device in self.crew.hardware.devices]
        self.broken: SparcelError | None = None  # why no more work is taken
        self.open: dict[int, _Task] = {}  # by ticket
        self.last = 0  # the newest ticket

    def restart(self) -> None:
        """New devices, which hold nothing, in place of all the old. They are fewer if there is no room."""
        self.open.clear()
        self.crew = self._cluster._replace(self.crew)
        self.names = [device.name for device in self.crew.hardware.devices]
        self.broken = None

    def has_lost_a_device(self) -> bool:
        """One that died while idle counts too, though no work has missed it yet."""
        self.check_owner()
        return isinstance(self.broken, DeviceLostError) if self.broken else bool(self.crew.lost())

    def close(self) -> None:
        self.broken = SparcelError("this job is closed, and its devices are gone; read its state before closing")
        self._cluster._dismiss(self.crew)

    def tell(self, device: int, header: Sequence[Any], arrays: Sequence[Any] = ()) -> None:
        self.check()
        with self.shield:
            self.crew.mailbox.send(device, header, arrays)

    def submit(self, kind: str, work: Work) -> int:
        """Gives a ticket."""
        self.check()
        with self.shield:
            self.last = ticket = self.last + 1
            self.open[ticket] = _Task(work.keys())
            for device, (arguments, arrays) in work.items():
                self.crew.mailbox.send(device, (kind, ticket, *arguments), arrays)
        return ticket

    def finish(self, ticket: int, commit: bool = False, spin: bool = False) -> dict[int, Sequence[np.ndarray]]:
        """Wait for every answer, at first awake if `spin`. A failure or an interrupt cancels all open tickets."""
        with self.shield:
            try:
                self._await(task := self.open[ticket], spin)
            except BaseException:
                self.cancel()
                raise
            del self.open[ticket]
            for device in task.devices if commit else ():
                self.crew.mailbox.send(device, ("commit", ticket))
        return task.answers

    def cancel(self) -> None:
        if self.open and not self.broken:
            self.check_owner()
            with self.shield:
                for device in range(len(self.names)):
                    self.crew.mailbox.send(device, ("cancel", self.last))
                self.open.clear()

    def ask(self, requests: Work) -> dict[int, Sequence[np.ndarray]]:
        """Requests to the devices' stores. A step that was started ahead gives way."""
        self.cancel()
        return self.finish(self.submit("store", requests))

    def ask_in_turn(self, requests: Iterable[Work], ahead: int) -> None:
        """Like `ask` on each, but with so many under way while the next is made."""
        self.cancel()
        tickets = deque[int]()
        for work in requests:
            if len(tickets) == ahead:
                self.finish(tickets.popleft())
            tickets.append(self.submit("store", work))
        for ticket in tickets:
            self.finish(ticket)

    def check(self) -> None:
        self.check_owner()
        if self.broken:
            raise self.broken.with_traceback(None)

    def check_owner(self) -> None:
        if self._owner:
            self._owner.check()

    def _await(self, task: _Task, spin: bool) -> None:
        watched = time.monotonic()
        while task.failure is None and len(task.answers) < len(task.devices):
            self.shield.check()
            self.check()
            for (number, device, failure), arrays in self.crew.mailbox.poll(_POLL_SECONDS, spin):
                if answered := self.open.get(number):
                    answered.answers[device] = arrays
                    answered.failure = answered.failure or (failure and f"{failure}, on {self.names[device]}")
                elif number == CUT:
                    self._lose(self.crew.lost() or {device: failure})
            if time.monotonic() - watched > _WATCH_SECONDS:
                self._lose(self.crew.lost())
                watched = time.monotonic()
        if task.failure:
            raise StepError(task.failure)

    def _lose(self, causes: Mapping[int, str]) -> None:
        if causes:
            self.broken = DeviceLostError("; ".join(f"{self.names[k]} was lost: {why}" for k, why in causes.items()))
            self.check()
