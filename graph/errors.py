"""The errors that Sparcel raises, and how it words them."""

import logging


class SparcelError(Exception):
    """The base of every error that Sparcel raises."""


class TraceError(SparcelError):
    """A function, or the data given to it, cannot be turned into a graph."""


class GraphError(SparcelError):
    """A graph is malformed, or has no value of the name asked for."""


class PlacementError(SparcelError):
    """No plan meets the constraints on these devices."""


class StepError(SparcelError):
    """The step failed. No state changed, and the job goes on."""


class DeviceLostError(SparcelError):
    """A device died or stopped answering."""


class FormatError(SparcelError):
    """A file is damaged, or is not of a kind or version that can be read."""


def at(source: str | None) -> str:
    """The user's line, as the tail of a sentence."""
    return f" (at {source})" if source else ""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def warn(text: str) -> None:
    logging.getLogger("sparcel").warning(printable(text))
