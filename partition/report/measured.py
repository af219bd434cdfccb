"""The measured timeline, from the Chrome trace that `Trainer.timeline` writes."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from sparcel.graph.errors import FormatError
from sparcel.graph.types import type_of
from sparcel.partition.simulator import Span

if TYPE_CHECKING:
    from sparcel.partition.plan import Plan


def read_timeline(path: str | os.PathLike[str], plan: Plan) -> tuple[dict[str, list[Span]], str | None]:
    """The spans, with waits left as gaps as in the estimate, and a caveat if they are of another batch's shapes."""
    name, timeline = repr(os.fspath(path)), dict[str, list[Span]]()
    try:
        trace = json.loads(Path(path).read_bytes())
        events = trace["traceEvents"]
        caveat = _other_batch(trace.get("otherData", {}).get("inputs", {}), plan)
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
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"{type(error).__name__}: {error}"  # the repr of a decoding error holds the whole file
        raise FormatError(f"{name} is not a file that Trainer.timeline wrote: {cause:.200}") from error
    return timeline, caveat


def _other_batch(inputs: dict[str, str], plan: Plan) -> str | None:
    for value in plan.graph.inputs:
        if value.name in inputs and inputs[value.name] != str(type_of(value)):
            return (
                "the timeline was measured on another batch, so its times do not compare with the estimate: "
                f"{value.name!r} was {inputs[value.name]}, and here is {type_of(value)}"
            )
    return None
