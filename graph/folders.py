"""Where Sparcel keeps compiled kernels, and how it writes a file."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

CACHE_VARIABLE = "SPARCEL_CACHE"


def cache_folder() -> Path | None:
    """None if there is no folder that only this user can write: the cache holds code that gets run."""
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = Path(os.environ.get(CACHE_VARIABLE) or Path(home, "sparcel")).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    private = status.st_uid == os.getuid() and not status.st_mode & 0o022
    return folder if private and os.access(folder, os.W_OK) else None


@contextmanager
def written_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all. A pipe or a device is written to, since renaming would replace it."""
    if os.path.exists(path) and (not os.path.isfile(path) or os.path.dirname(os.path.abspath(path)) == "/dev"):
        with open(path, "wb") as file:
            yield file
        return
    draft = Path(f"{os.fspath(path)}.{threading.get_native_id()}.partial")
    try:
        with open(draft, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
