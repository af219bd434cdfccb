"""What a Session, a Job and a Trainer have in common."""

import os
from typing import Self

from sparcel.cluster.engine import Engine
from sparcel.graph.errors import SparcelError
from sparcel.partition.plan import Plan


class Runner:
    _engine: Engine

    @property
    def plan(self) -> Plan:
        """The plan of the last step."""
        if self._engine.plan is None:
            since = f" after resuming at step {self._engine.steps}" if self._engine.steps else ""
            raise SparcelError(f"there is no plan before the first step{since}, as plans depend on the batch's shapes")
        return self._engine.plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint to the folder `path`. It replaces those in it, once it is whole."""
        self._engine.save(path)

    def restore(self, path: str | os.PathLike[str], *, grow: bool = False, resume: bool = True) -> None:
        """Take on the state in a checkpoint, or in a folder's newest. With `grow`, tables may have gained rows.

        If it was saved during a `fit`, the next such call goes on from there, unless `resume` is false.
        """
        self._engine.restore(path, grow, resume)

    def close(self) -> None:
        """Stop the devices. Their state is gone afterwards."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
