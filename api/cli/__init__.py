"""The `sparcel` command."""

import os
import sys
from collections.abc import Sequence

from sparcel.cli.commands import app
from sparcel.graph.errors import DeviceLostError, PlacementError, SparcelError, printable

# 1 is for any other failure, and 2 for a fault in the command line.
_EXIT_CODES: dict[type, int] = {PlacementError: 3, DeviceLostError: 4}


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="sparcel")
    except (SparcelError, OSError, MemoryError) as error:
        if os.environ.get("SPARCEL_TRACEBACK"):
            raise
        print(f"sparcel: {printable(_message(error))}", file=sys.stderr)
        sys.exit(_EXIT_CODES.get(type(error), 1))


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename!r}: {error.strerror}"
    return str(error) or type(error).__name__
