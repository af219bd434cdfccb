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
        self.hardware, self._call, self._job, self._timeout = hardware, call, job, options.timeout
        self._near: dict[int, int] = {}  # the pids of the devices on this machine
        self._stopped: dict[int, float] = {}  # since when
        self._watched = 0.0
        shared = {"secret": secrets.token_bytes(32), "ports": options.ports, "timeout": float(options.timeout)}

        def channels(host: str) -> dict[str, Any]:
            return {"host": host, "ip": ips[host] if len(ips) > 1 else None, **shared}

        mailbox = SocketMailbox(**channels(host))
        self.mailbox: Mailbox = mailbox
        try:
            sharing = Counter(ips[device.host] for device in hardware.devices)
            settings = [
                (device.threads, sharing[ips[device.host]], channels(device.host)) for device in hardware.devices
            ]
            pids, addresses = zip(*call("start", job, settings), strict=True)
            self.pids: Sequence[int] = pids
            self._near = {k: pids[k] for k, device in enumerate(hardware.devices) if ips[device.host] == ips[host]}
            peers = [*addresses, tuple(mailbox.address)]
            mailbox.meet(peers)
            call("serve", job, peers)
        except BaseException:
            self.stop()
            raise

    def lost(self) -> dict[int, str]:
        """Ray knows who has died. A stopped process is seen here if it is near, and by its heartbeats if not."""
        now, known = time.monotonic(), self._stopped if time.monotonic() - self._watched < _UNWATCHED_SECONDS else {}
        self._stopped = {k: known.get(k, now) for k, pid in self._near.items() if _is_stopped(pid)}
        late = [k for k, since in self._stopped.items() if now - since > self._timeout]
        lost = dict.fromkeys(late, f"its process has been stopped for {self._timeout:g} s")
        lost |= dict(self._call("lost", self._job))
        self._watched = time.monotonic()
        return lost

    def stop(self) -> None:
        for k in self._stopped:
            with suppress(OSError):
                if _is_stopped(self._near[k]):  # so it would not hear Ray ask it to end
                    os.kill(self._near[k], signal.SIGKILL)
        with suppress(DeviceLostError):
            self._call("stop", self._job)
        self.mailbox.close()


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except (OSError, IndexError):
        return False
