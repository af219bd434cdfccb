"""What takes most of a step, by the plan's simulation."""

from collections import defaultdict
from pathlib import PurePath

from sparcel.partition import insight
from sparcel.partition.plan import Plan

_EXCHANGES = ("Send", "Recv", "Feed", "Report")


def bottleneck(plan: Plan) -> str:
    """Of the device that computes most: its transfers and waits, or else its costliest op and line."""
    work = {
        device: [span for span in spans if span.op not in _EXCHANGES]
        for device, spans in insight.timeline(plan).items()
    }
    busy = {device: sum(span.stop - span.start for span in spans) for device, spans in work.items()}
    busiest, step = max(busy, key=busy.__getitem__), plan.estimate.step_seconds or 1
    used = sum(1 for seconds in busy.values() if seconds)
    if 0 < used < len(busy):
        return f"the plan uses only {used} of the devices"
    if busy[busiest] < step / 2:
        waits = f"{'transfers and waits' if used > 1 else 'feeding the step'} ({1 - busy[busiest] / step:.0%})"
        return f"{waits}; {crowd}" if (crowd := insight.crowding(plan)) else waits
    seconds = defaultdict[str, float](float)
    for span in work[busiest]:
        source = plan.graph[span.name].source if span.name in plan.graph else None
        name = "updates" if span.op in ("Commit", "SparseApply") else span.op
        seconds[f"{name} at {PurePath(source).name}" if source and name == span.op else name] += span.stop - span.start
    name, longest = max(seconds.items(), key=lambda item: item[1])
    return f"{name} ({longest / step:.0%})"
