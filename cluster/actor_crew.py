"""A job's devices as Ray actors."""

import os
import secrets
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparcel.cluster.crew import Dismissed
from sparcel.cluster.forks import this_process
from sparcel.cluster.options import Options
from sparcel.graph.errors import DeviceLostError
from sparcel.partition.devices import Hardware
from sparcel.runtime.mailbox import Mailbox
from sparcel.runtime.socket_mailbox import SocketMailbox

_UNWATCHED_SECONDS = 5  # after so long a gap, a process that is stopped again may have run in between


class ActorCrew:
    """`call(method, ...)` runs a method of `actors.Actors`, in whichever process is connected to Ray.

    The driver is on `host`, and `ips` has an address for each host.
    """

    def __init__(
        self,
        call: Callable[..., Any],
        job: str,
        hardware: Hardware,
        host: str,
        ips: Mapping[str, str],
        options: Options,
    ) -> None:
        self.hardware, self._call, self._job = hardware, call, job
        self._host, self._ips, self._options = host, ips, options
        self.mailbox: Mailbox = Dismissed()
        self.pids: Sequence[int] = ()
        self._stopped: dict[int, float] = {}  # since when
        self._watched, self._owner = 0.0, this_process()
        try:
            self._open()
        except BaseException:
            self.stop()
            raise

    def renew(self) -> None:
        """Every device starts empty and on new channels, but only the lost ones in a new process."""
        self._end_stopped()
        for k in range(len(self.pids)):
            self.mailbox.send(k, ("stop",))
        self._call("weed", self._job)
        self.mailbox.close()
        self.mailbox = Dismissed()
        self._open()

    def lost(self) -> dict[int, str]:
        """Ray knows who has died. A stopped process is seen here if it is near, and by its heartbeats if not."""
        now, known = time.monotonic(), self._stopped if time.monotonic() - self._watched < _UNWATCHED_SECONDS else {}
        near = [k for k, device in enumerate(self.hardware.devices) if self._ips[device.host] == self._ips[self._host]]
        self._stopped = {k: known.get(k, now) for k in near if _is_stopped(self.pids[k])}
        late = [k for k, since in self._stopped.items() if now - since > self._options.timeout]
        lost = dict.fromkeys(late, f"its process has been stopped for {self._options.timeout:g} s")
        lost |= dict(self._call("lost", self._job))
        self._watched = time.monotonic()
        return lost

    def stop(self) -> None:
        if not self._owner.is_here():
            return
        self._end_stopped()
        with suppress(DeviceLostError):
            self._call("stop", self._job)
        self.mailbox.close()

    def _open(self) -> None:
        ips, devices, options = self._ips, self.hardware.devices, self._options
        shared = {"secret": secrets.token_bytes(32), "ports": options.ports, "timeout": float(options.timeout)}

        def channels(host: str) -> dict[str, Any]:
            return {"host": host, "ip": ips[host] if len(ips) > 1 else None, **shared}

        self.mailbox = mailbox = SocketMailbox(**channels(self._host), spins=True)
        sharing = Counter(ips[device.host] for device in devices)
        settings = [(d.threads, sharing[ips[d.host]], channels(d.host)) for d in devices]
        self.pids, addresses = zip(*self._call("start", self._job, settings), strict=True)
        peers = [*addresses, tuple(mailbox.address)]
        mailbox.meet(peers)
        self._call("serve", self._job, [device.kind for device in devices], peers)

    def _end_stopped(self) -> None:
        """They would not hear Ray ask them to end."""
        while self._stopped:
            if _is_stopped(pid := self.pids[self._stopped.popitem()[0]]):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except (OSError, IndexError):
        return False
