"""A Ray of Sparcel's own, which stays on this host and leaves nothing behind.

It is run by a keeper process (`python -m sparcel.cluster.keeper`), so the user's process keeps its environment,
its signal handlers and its freedom to join another Ray. The keeper cleans up when its input closes, even if the
driver was killed.
"""

import os
import pkgutil
import secrets
import select
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import threading
from itertools import count
from pathlib import Path
from typing import Any, Self

import msgpack

from sparcel.cluster.forks import this_process
from sparcel.graph import errors
from sparcel.graph.folders import CACHE_VARIABLE, cache_folder

_REPLY_SECONDS, _STARTS = 300, 3
_LONGEST_FOLDER = 36  # Ray puts sockets about 70 bytes deep in it, and a socket's path holds 107


def environment(home: Path) -> dict[str, str]:
    """Settings under which Ray listens on loopback only, and asks no cloud metadata address where it is."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # its presence is what skips that probe
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    given = inherited["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in inherited else []
    if paths := _own_folder() + given:
        inherited["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))
    return inherited | {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        CACHE_VARIABLE: str(cache_folder() or home / "kernels"),
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_enable_metrics_collection": "0",  # nobody reads them, and they take the devices' cores
        "REPORTER_UPDATE_INTERVAL_MS": "3600000",
        "RAY_worker_register_timeout_seconds": "240",  # many actors may start at once on few cores
    }


def _own_folder() -> list[str]:
    """Where the script found Sparcel, unless it is installed there. The devices would find none, or another version."""
    folder = os.path.abspath(Path(__file__).parents[2])
    is_installed = folder in (*site.getsitepackages(), site.getusersitepackages())
    if is_installed or folder not in map(os.path.abspath, sys.path):
        return []
    shadows = any(module.name in sys.stdlib_module_names for module in pkgutil.iter_modules([folder]))
    return [] if shadows else [folder]  # Ray needs far more of the standard library than the script does


def private_folder() -> Path:
    short = len(tempfile.gettempdirb()) + len("/sparcel-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="sparcel-", dir=None if short else "/tmp"))


class PrivateRay:
    """Stands in for the keeper's `Actors`: `call` runs one of its methods there."""

    def __init__(self, devices: int) -> None:
        self._folder, self._lock, self._numbers = private_folder(), threading.Lock(), count()
        self._replies, self._owner = msgpack.Unpacker(), this_process()
        with open(self._folder / "keeper.log", "wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", "sparcel.cluster.keeper", str(devices)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                env=environment(self._folder),
                start_new_session=True,  # Ctrl-C is for the driver to act on
            )

    @classmethod
    def started(cls, devices: int) -> Self:
        """Ray gives its own start 30 s, which a busy machine can miss. So it gets several tries."""
        for tries in count(1):
            ray = cls(devices)
            try:
                ray.call("ping")
                return ray
            except BaseException as error:
                ray.close()
                if tries == _STARTS or not isinstance(error, errors.DeviceLostError):
                    raise
        raise AssertionError

    def call(self, method: str, *arguments: Any) -> Any:
        requests, replies = self._keeper.stdin, self._keeper.stdout
        assert requests and replies
        with self._lock:
            number, waiting = next(self._numbers), select.poll()
            waiting.register(replies, select.POLLIN)
            try:
                requests.write(msgpack.packb((number, method, arguments)))
                while waiting.poll(_REPLY_SECONDS * 1000) and (data := replies.read(1 << 16)):
                    self._replies.feed(data)
                    for answered, error, result in self._replies:  # earlier ones were left by an interrupt
                        if answered in (number, None) and error:
                            raise getattr(errors, error, errors.DeviceLostError)(result)
                        if answered == number:
                            return result
            except (BrokenPipeError, ValueError):
                pass
        log = self._folder / "keeper.log"
        said = log.read_text(errors="replace")[-2000:] if log.exists() else ""
        raise errors.DeviceLostError(f"the local Ray stopped answering{'. ' * bool(said)}{said}".strip())

    def alive(self) -> bool:
        return self._keeper.poll() is None

    def close(self) -> None:
        if not self._owner.is_here():
            return
        try:
            self._keeper.communicate(msgpack.packb(None), timeout=60)
        except subprocess.TimeoutExpired:
            os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.wait()
        shutil.rmtree(self._folder, ignore_errors=True)
