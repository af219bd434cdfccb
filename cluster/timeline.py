"""What each device did during one step, in the Chrome trace format, which Perfetto shows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from sparcel.graph.ir import Graph
from sparcel.graph.types import type_of

# By device: the name, kind and source line of each thing done, and its start and end by the host's clock.
Events = Mapping[str, Sequence[tuple[str, str, str | None, float, float]]]


def write_trace(file: TextIO, events: Events, graph: Graph) -> None:
    """`graph` is the plan's. Its nodes have the same names for any batch, so the report needs its inputs' types."""
    origin = min((event[3] for done in events.values() for event in done), default=0)
    trace: list[dict[str, Any]] = []
    for row, (device, done) in enumerate(events.items()):
        place = {"pid": 0, "tid": row}
        trace.append({"ph": "M", "name": "thread_name", "args": {"name": device}, **place})
        for name, kind, source, start, end in done:
            times = {"ts": (start - origin) * 1e6, "dur": (end - start) * 1e6}
            trace.append({"ph": "X", "name": name, "cat": kind, "args": {"source": source}, **times, **place})
    inputs = {value.name: str(type_of(value)) for value in graph.inputs}
    json.dump({"traceEvents": trace, "displayTimeUnit": "ms", "otherData": {"inputs": inputs}}, file)
