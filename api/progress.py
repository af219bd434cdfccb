"""How `fit` shows its progress: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
import time
from contextlib import suppress
from datetime import timedelta
from typing import Self

_log = logging.getLogger("sparcel")
_BAR_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Progress:
    """Of `total` steps, which may be unknown, `done` were applied before. Silent if the logger is set above INFO."""

    def __init__(self, total: int | None, epochs: int, done: int = 0) -> None:
        from rich import progress  # not at the top, since every device imports the package
        from rich.console import Console

        console, self._total, self._epochs = Console(stderr=True), total, epochs
        self._quiet = _log.level > logging.INFO or _log.manager.disable >= logging.INFO
        self._has_bar = console.is_interactive and not self._quiet
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}"),
            console=console,
            auto_refresh=False,
            redirect_stdout=Console().is_terminal,  # a callback's prints stay in the file that they were sent to
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._steps, self._epoch = done, 0
        self._recent: list[float] = []
        self._of_epoch: list[float] = []
        # The clock starts after the first step, which also plans and compiles.
        self._start = self._shown = time.monotonic()
        self._first, self._examples = done + 1, 0

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def advance(self, epoch: int, loss: float, examples: int) -> None:
        self._steps, self._epoch, now = self._steps + 1, epoch, time.monotonic()
        self._recent.append(loss)
        self._of_epoch.append(loss)
        if self._steps == self._first:
            self._start = self._shown = now
        else:
            self._examples += examples
        if now - self._shown > (_BAR_SECONDS if self._has_bar else _LOG_SECONDS):
            self._show(self._recent)

    def end_epoch(self, validation: float | None = None) -> None:
        """Show the epoch's mean loss."""
        if self._total is None and self._epoch == 0:  # the later epochs are likely to be as long
            self._total = self._steps * self._epochs
        if self._of_epoch:
            self._show(self._of_epoch, validation)
        self._of_epoch = []

    def _show(self, losses: list[float], validation: float | None = None) -> None:
        self._shown, self._recent = time.monotonic(), []
        parts = [f"epoch {self._epoch + 1}/{self._epochs}", f"loss {sum(losses) / len(losses):.4g}"]
        if validation is not None:
            parts.append(f"validation {validation:.4g}")
        if self._steps > self._first and (elapsed := self._shown - self._start) > 0:
            parts.append(f"{self._examples / elapsed:,.0f} examples/s")
            if self._total and self._total > self._steps:
                left = elapsed * (self._total - self._steps) / (self._steps - self._first)
                parts.append(f"{timedelta(seconds=round(left))} left")
        text = "  ".join(parts)
        if self._has_bar:
            self._bar.update(self._task, total=self._total, completed=self._steps, description=text, refresh=True)
        elif _log.hasHandlers():
            _log.info(text)
        elif sys.stderr and not self._quiet:
            with suppress(OSError, ValueError):  # a closed stream or a full disk is no reason to stop training
                print(text, file=sys.stderr, flush=True)
