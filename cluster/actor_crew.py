"""A job's devices as Ray actors."""

import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sparcel.graph.errors import DeviceLostError
from sparcel.partition.devices import Device
from sparcel.runtime.mailbox import Mailbox
from sparcel.runtime.socket_mailbox import SocketMailbox

_SPIN_SECONDS = 0.002


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class ActorCrew:
    """`call(method, ...)` runs a method of `actors.Actors`, in whichever process is connected to Ray."""

    def __init__(self, call: Callable[..., Any], devices: Sequence[Device]) -> None:
        self._call, self._job, secret = call, secrets.token_hex(8), secrets.token_bytes(32)
        ip = "127.0.0.1" if len({device.host for device in devices}) > 1 else None
        spin = _SPIN_SECONDS if len(devices) <= cores() else 0
        settings = [{"host": d.host, "secret": secret, "ip": ip, "threads": d.threads, "spin": spin} for d in devices]
        mailbox = SocketMailbox(devices[0].host, secret, ip)
        self.mailbox: Mailbox = mailbox
        try:
            pids, addresses = zip(*call("start", self._job, settings), strict=True)
            self.pids: Sequence[int] = pids
            peers = [*addresses, tuple(mailbox.address)]
            mailbox.meet(peers)
            call("serve", self._job, peers)
        except BaseException:
            self.stop()
            raise

    def lost(self) -> dict[int, str]:
        return dict(self._call("lost", self._job))

    def stop(self) -> None:
        with suppress(DeviceLostError):
            self._call("stop", self._job)
        self.mailbox.close()
