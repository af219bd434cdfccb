"""The measured timeline, from the Chrome trace that `Trainer.timeline` writes."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from sparcel.graph.errors import FormatError
from sparcel.partition.simulator import Span

if TYPE_CHECKING:
    from sparcel.partition.plan import Plan


def read_timeline(path: str | os.PathLike[str], plan: Plan) -> dict[str, list[Span]]:
    """Waits are left as gaps, as in the estimate."""
    name, timeline = repr(os.fspath(path)), dict[str, list[Span]]()
    try:
        events = json.loads(Path(path).read_bytes())["traceEvents"]
        devices = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
        for event in events:
            if event["ph"] == "X" and event["cat"] != "wait":
                device, node, start, seconds = (
                    devices[event["tid"]],
                    event["name"],
                    event["ts"] / 1e6,
                    event["dur"] / 1e6,
                )
                graph = plan.subgraphs.get(device)
                if graph is None or not (node in graph or event["cat"] == "commit"):
                    raise FormatError(f"{name} was measured on another plan: this one has no {node!r} on {device!r}")
                if not (isinstance(node, str) and math.isfinite(start + seconds)):
                    raise ValueError("an event has no name or no time")
                op = graph[node].op if node in graph else "Commit"
                timeline.setdefault(device, []).append(Span(node, op, start, start + seconds))
    except OSError as error:
        raise FormatError(f"{name} cannot be read: {error.strerror}") from error
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"{name} is not a file that Trainer.timeline wrote: {error!r}") from error
    return timeline
