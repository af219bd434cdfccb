"""Surviving a lost device: start all devices anew from the last checkpoint, and replay the journal.

Survivors keep their processes and nothing else. So no half-applied step or earlier message reaches the new devices.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from sparcel.cluster.checkpoint_file import CheckpointFile
from sparcel.cluster.checkpoint_folder import Folder, checkpoints_in
from sparcel.cluster.journal import Journal
from sparcel.cluster.programs import Computation, Programs
from sparcel.graph.errors import DeviceLostError, FormatError, SparcelError, warn

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoints:
    """Save to `directory` every so many steps, start from its newest checkpoint, and recover from lost devices.

    `retries` caps the recoveries in a row with no progress between them.
    """

    directory: str | os.PathLike[str]
    every: int = 1000
    keep: int = 3
    _: KW_ONLY
    retries: int = 5

    def __post_init__(self) -> None:
        if not isinstance(self.directory, (str, os.PathLike)) or not os.fspath(self.directory):
            raise SparcelError(f"the directory for checkpoints must be a path, not {self.directory!r}")
        for name, least in (("every", 1), ("keep", 1), ("retries", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
                raise SparcelError(f"{name} must be a whole number of at least {least}, not {value!r}")


class Recovery:
    """At every moment, the base and the journal together are the job's state."""

    def __init__(self, options: Checkpoints, first: Mapping[str, Any]) -> None:
        if not isinstance(options, Checkpoints):
            raise SparcelError(f'checkpoints must be like sp.Checkpoints("folder"), not {options!r}')
        self.options, self.folder = options, Folder(options.directory)
        self.journal = Journal(self.folder.path)
        self.due = False  # whether a checkpoint must be written before the next step
        self._base: Path | Mapping[str, Any] = first

    def newest(self) -> CheckpointFile | None:
        """The newest checkpoint that is whole. To start from nothing when all are damaged would be to lose them."""
        damage: list[FormatError] = []
        for path in reversed(checkpoints_in(self.folder.path)):
            try:
                found = CheckpointFile(path)
            except FormatError as error:
                damage.append(error)
                continue
            for skipped in damage:
                warn(f"{skipped}; starting from {found.name} instead")
            return found
        if damage:
            raise damage[0]
        return None

    def rebase(self, base: Path | Mapping[str, Any]) -> None:
        """The state is now that of a checkpoint, or of a source of rows for each variable."""
        self._base, self.due = base, False
        self.journal.clear()

    def surviving(self, programs: Programs, work: Callable[[], T]) -> T:
        """`work` must leave the state alone if it fails, or have put its change in the journal."""
        for losses in count():
            try:
                if losses:
                    self._recover(programs)
                return work()
            except _Hopeless as error:
                raise DeviceLostError(str(error)) from error.__cause__
            except DeviceLostError as error:
                if losses == self.options.retries:
                    raise DeviceLostError(f"{error}. The job gave up after {losses} recoveries in a row") from None
                warn(f"{error}. Recovering from the last checkpoint")
        raise AssertionError

    def close(self) -> None:
        self.journal.clear()
        self.folder.close()

    def _recover(self, programs: Programs) -> None:
        dispatcher, variables = programs.dispatcher, programs.variables
        loss = dispatcher.broken or DeviceLostError("a device was lost")
        try:
            base = self._base
            programs.restart(variables.sources_in(CheckpointFile(base)) if isinstance(base, Path) else base)
            for action, arrays in self.journal:
                if isinstance(action, Computation):
                    dispatcher.finish(programs.submit(programs.load(action), arrays), commit=True)
                else:
                    variables.write(action, **arrays)
        except BaseException as error:
            dispatcher.broken = dispatcher.broken or loss  # a state that is half replayed must never be used
            if isinstance(error, SparcelError) and not isinstance(error, DeviceLostError):
                raise _Hopeless(f"{loss}. The job cannot recover: {error}") from error
            raise


class _Hopeless(Exception):
    """Another try would fail in the same way."""
