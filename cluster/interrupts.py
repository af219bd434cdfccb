"""Holding Ctrl-C back while a message is half sent or a step is half committed."""

import _signal as signal  # `signal` makes enums of results, at ten times the cost
from types import FrameType
from typing import Any


class Shield:
    """A re-entrant context in which SIGINT is noted, and acted on at `check()` or at the end."""

    def __init__(self) -> None:
        self._depth, self._noted = 0, False
        self._handler: Any = None

    def __enter__(self) -> None:
        if not self._depth and callable(signal.getsignal(signal.SIGINT)):
            try:  # noqa: SIM105 (`suppress` would cost as much as all the rest)
                self._handler = signal.signal(signal.SIGINT, self._note)
            except ValueError:  # only the main thread gets signals
                pass
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._handler:
            handler, self._handler = self._handler, None
            signal.signal(signal.SIGINT, handler)
            self._deliver(handler)

    def check(self) -> None:
        self._deliver(self._handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._noted = True

    def _deliver(self, handler: Any) -> None:
        if self._noted:
            self._noted = False
            handler(signal.SIGINT, None)
