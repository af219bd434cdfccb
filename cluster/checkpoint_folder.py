"""A folder of checkpoints, each of which appears whole or not at all."""

import fcntl
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from sparcel.cluster.checkpoint_file import CheckpointFile
from sparcel.cluster.forks import this_process
from sparcel.graph.errors import FormatError, SparcelError, StepError

# Numbered in the order of writing, because a job may go back to an earlier step.
_NAME = re.compile(r"([0-9]+)-step-[0-9]+\.npz")
_DRAFT, _LOCK = ".sparcel-draft", ".sparcel-lock"


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    try:
        return sorted((path for path in folder.iterdir() if _NAME.fullmatch(path.name)), key=_number)
    except OSError as error:
        raise FormatError(f"{str(folder)!r} cannot be read: {error.strerror}") from error


def _number(path: Path) -> int:
    return int(path.name.partition("-")[0])


def open_checkpoint(path: str | os.PathLike[str]) -> CheckpointFile:
    """The file at `path`, or the newest in that folder."""
    path = Path(path)
    while path.is_dir():
        if not (found := checkpoints_in(path)):
            raise FormatError(f"there is no checkpoint in {str(path)!r}")
        try:
            return CheckpointFile(found[-1])
        except FormatError:
            if checkpoints_in(path)[-1:] == found[-1:]:  # otherwise a running job has just replaced it
                raise
    return CheckpointFile(path)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """A checkpoint's arrays by path. They are mapped from the file, so only the rows that are used take memory."""
    return open_checkpoint(path).arrays()


class Folder:
    """Locked against other writers until it is closed, or its process ends."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self._owner = Path(path).resolve(), this_process()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = open(os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb")  # noqa: SIM115
        except OSError as error:
            raise SparcelError(f"{str(path)!r} cannot be a folder of checkpoints: {error.strerror}") from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SparcelError(
                f"another job writes checkpoints to {str(path)!r}; close it, or use another folder"
            ) from None
        except OSError:
            pass  # some network file systems have no locks

    def publish(self, steps: int, write: Callable[[BinaryIO], None], keep: int) -> Path:
        """Older checkpoints go only once the new one is on the disk."""
        older, draft = checkpoints_in(self.path), self.path / _DRAFT
        path = self.path / f"{_number(older[-1]) + 1 if older else 1:06}-step-{steps}.npz"
        try:
            draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            self._sync()
        except OSError as error:
            raise StepError(f"no checkpoint could be written to {str(self.path)!r}: {error.strerror}") from error
        finally:
            with suppress(OSError):
                draft.unlink()
        for old in [*older, path][:-keep]:
            with suppress(OSError):
                old.unlink()
        return path

    def close(self) -> None:
        with suppress(OSError, ValueError):
            if self._owner.is_here():  # a forked child shares the descriptor, and with it the lock
                fcntl.flock(self._lock, fcntl.LOCK_UN)
        self._lock.close()

    def _sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
