"""How `fit` shows its progress: a bar on a terminal, and log lines elsewhere."""

import logging
import time
from typing import Self

from rich import progress
from rich.console import Console

_log = logging.getLogger("sparcel")
_BAR_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    def __init__(self, total: int | None, epochs: int) -> None:
        self._console, self._total, self._epochs = Console(stderr=True), total, epochs
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            auto_refresh=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total)
        self._period = _BAR_SECONDS if self._console.is_terminal else _LOG_SECONDS
        self._start = self._shown = time.monotonic()
        self._steps = self._examples = self._epoch = 0
        self._losses: list[float] = []

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def advance(self, epoch: int, loss: float, examples: int) -> None:
        self._steps, self._examples, self._epoch = self._steps + 1, self._examples + examples, epoch
        self._losses.append(loss)
        if time.monotonic() - self._shown > self._period:
            self.show()

    def show(self) -> None:
        """The mean loss since it was last shown."""
        if not self._losses:
            return
        self._shown, loss = time.monotonic(), sum(self._losses) / len(self._losses)
        elapsed, self._losses = max(self._shown - self._start, 1e-9), []
        text = f"epoch {self._epoch + 1}/{self._epochs}  loss {loss:.4g}  {self._examples / elapsed:,.0f} examples/s"
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._steps, description=text, refresh=True)
            return
        if self._total:
            text += f"  {elapsed * (self._total - self._steps) / self._steps:.0f} s left"
        if _log.hasHandlers():
            _log.info(text)
        else:
            self._console.out(text, highlight=False)
