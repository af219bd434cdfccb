"""Where a call of `fit` begins: at the start of its data, or where a checkpoint left the same call.

A script that is started again makes the same calls in the same order, so they are matched in that order.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from sparcel.cluster.checkpoint_file import Position

_log = logging.getLogger("sparcel")


class FitCalls:
    """Without checkpoints no script is run again, so it then `remembers` only a call that is under way."""

    def __init__(self, remembers: bool) -> None:
        self._remembers = remembers
        self._made: list[Position] = []
        self._running: Position | None = None
        self._coming = deque[Position]()  # that a checkpoint knows
        self._by_hand = False  # whether that one was restored, and not resumed

    def recorded(self) -> list[Position]:
        """For a checkpoint. A call that goes on must be the last, or it would count as over."""
        return [*self._made, *(() if self._running and not self._running.ended else self._coming)]

    def expect(self, recorded: Iterable[Position]) -> None:
        self._coming, self._by_hand = deque(recorded), False

    def restored(self, resume: bool) -> None:
        """A checkpoint that is restored by hand is not of the same script, so its finished calls will not come."""
        self.expect([position for position in self._coming if resume and not position.ended])
        self._by_hand = True
        if not self._running:  # a call whose callback restores goes on, and later checkpoints must know it
            self._made = []

    def advance(self, position: Position, loss: float) -> None:
        self._coming.clear()  # what a callback restored is now in the past
        position.batch += 1
        position.loss.append(loss)

    @contextmanager
    def call(self, data: str, on_trained: Callable[[], None]) -> Iterator[tuple[Position, bool]]:
        """The call's position, and whether it is over whatever its epochs."""
        if self._running:  # a callback's own call is not made again
            yield self._taken(data) or Position(data), False
            return
        position = self._begun(data)
        position.ended, done, over = False, len(position.loss), position.stopped or bool(self._coming)
        try:
            self._running = position
            yield position, over
            position.ended = True
            if len(position.loss) != done:
                on_trained()
        finally:
            self._running = None
            if self._coming and not (over or position.ended):  # a callback has just restored a call in its place
                self._made.pop()
            if not self._remembers:
                self._made = [other for other in self._made if other is position and not other.ended]

    def _taken(self, data: str) -> Position | None:
        return self._coming.popleft() if self._coming and self._coming[0].data == data else None

    def _begun(self, data: str) -> Position:
        if self._remembers and self._made and not self._made[-1].ended:
            self._coming.appendleft(self._made.pop())  # interrupted in this very process
        if position := self._taken(data):
            done = f"{position.epoch} epoch(s) and {position.batch} batch(es), which were done before"
            _log.warning("fit goes on after %s%s", done, "; for a new one, restore with resume=False" * self._by_hand)
        else:
            if self._coming and not self._coming[-1].ended:
                _log.warning(
                    "an interrupted fit had other data or options than this one, which starts at its first batch"
                )
            position = Position(data)
            self._coming.clear()
        self._made.append(position)
        self._by_hand = False
        return position
