"""Where a call of `fit` begins: at the start of its data, or where a checkpoint left the same call."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from sparcel.batches import Batches
from sparcel.cluster.checkpoint_file import Position
from sparcel.cluster.engine import Engine
from sparcel.graph.arguments import take_apart

_log = logging.getLogger("sparcel")


@contextmanager
def position_of(engine: Engine, training: Batches, options: str) -> Iterator[tuple[Position, bool]]:
    """The call's position, and whether it is over whatever its epochs.

    A script that is started again makes the same calls in the same order, so they are matched in that order.
    """
    data, waiting = _fingerprint(training, options), engine.resumable
    if engine.fitting:  # a callback's own call is not made again
        yield waiting.popleft() if waiting and waiting[0].data == data else Position(data), False
        return
    if engine.recovery and engine.positions and not engine.positions[-1].ended:
        waiting.appendleft(engine.positions.pop())  # interrupted in this very process
    resumed = bool(waiting) and waiting[0].data == data
    if resumed:
        position = waiting.popleft()
        _log.warning(
            "fit goes on after %d epoch(s) and %d batch(es), which were done before", position.epoch, position.batch
        )
    else:
        if waiting and not waiting[-1].ended:
            _log.warning("an interrupted fit had other data or options than this one, which starts at its first batch")
        position = Position(data)
        waiting.clear()
    engine.positions.append(position)
    position.ended, done, over = False, len(position.loss), position.stopped or bool(waiting)
    try:
        engine.fitting = position
        yield position, over
        position.ended = True
        if engine.recovery and len(position.loss) != done:
            engine.recovery.due = True
            engine.checkpoint_if_due()
    finally:
        engine.fitting = None
        if engine.resumable and not (over or position.ended):  # a callback has just restored a call in its place
            engine.positions.pop()
        if not engine.recovery:  # no script is run again without checkpoints, so only a call under way matters
            engine.positions = [other for other in engine.positions if other is position and not other.ended]


def _fingerprint(training: Batches, options: str) -> str:
    """Data that is at hand is known by its size and its first batch. A stream is taken on trust."""
    checksum = 0
    if training.count:
        for array in take_apart(next(iter(training.epoch(0))), "batch").sharing().feeds.values():
            checksum = zlib.crc32(array.data, checksum)
    return f"{options} {training.count} {checksum}"
