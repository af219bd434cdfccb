"""A plan in words: the overview that fits one screen, and the story of one node or variable."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from sparcel.graph.errors import GraphError, at, printable
from sparcel.graph.ir import Graph, Node
from sparcel.partition import insight
from sparcel.partition.constraints import is_free
from sparcel.partition.plan import Plan, homes_in
from sparcel.partition.quantities import counted, format_bytes, format_seconds
from sparcel.partition.simulator import message_seconds
from sparcel.partition.sizes import Sizes
from sparcel.partition.strategy import LAYOUTS

_WIDTH, _SHOWN = 100, 6
_LANE = re.compile(r"^(replica|shard)_\d+/")


def overview(plan: Plan) -> str:
    candidate, cost, counts = plan._candidate, plan.estimate, Counter(plan.placement.values())
    pieces = f", {counted(candidate.pieces, 'piece')} of the batch" * (candidate.pieces > candidate.replicas)
    lines = [
        f"Plan for {counted(len(plan.subgraphs), 'device')}: {counted(candidate.replicas, 'replica')}{pieces}",
        f"  about {format_seconds(cost.step_seconds)} a step, {format_bytes(cost.bytes_sent)} sent",
    ]
    devices = []
    for device, spans in zip(plan._hardware.devices, insight.timeline(plan).values(), strict=True):
        busy, limit = sum(span.stop - span.start for span in spans) / cost.step_seconds, device.memory
        memory = format_bytes(cost.memory[device.name]) + (f" of {format_bytes(limit)}" if limit else "")
        devices.append(f"  {device.name}: {counted(counts[device.name], 'node')}, {memory}, {busy:.0%} busy")
    lines += _some(devices)
    for layout in reversed(LAYOUTS):
        if paths := [path for path, mine in plan.layouts.items() if mine == layout]:
            lines.append(_listed(f"  {layout}: ", paths))
    lines += _some([f"  note: {note}" for note in plan._notes], 8)
    return printable("\n".join([*lines, *(f"  advice: {advice}" for advice in insight.advice(plan))]))


def _some(lines: list[str], most: int = _SHOWN) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"  ... and {len(lines) - most + 1:,} more"]


def _listed(head: str, names: Sequence[str]) -> str:
    """As many names as fit a line."""
    line = head + names[0][:_WIDTH]
    for k, name in enumerate(names[1:], 1):
        if len(line) + len(name) > _WIDTH - 18:
            return f"{line} and {len(names) - k:,} more"
        line += f", {name}"
    return line


def explain(plan: Plan, name: str) -> str:
    """`name` may also be that of a node of the one-device graph, which then stands for its duplicates."""
    nodes = {node.name: node for node in _every_node(plan.graph) if node.name in plan.placement}
    if name in plan._rationale.choices:
        lines = _variable(plan, name)
    elif found := [nodes[name]] if name in nodes else [n for n in nodes.values() if _LANE.sub("", n.name) == name]:
        lines = _node(plan, found)
    else:
        known = dict.fromkeys([*plan.layouts, *(_LANE.sub("", other) for other in nodes)])
        close = difflib.get_close_matches(str(name), list(known)[:5000])
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else "; plan.placement has the nodes' names"
        raise GraphError(printable(f"the plan has no node or variable named {name!r}{hint}"))
    return printable("\n".join([*lines, *_whole_plan(plan)]))


def _every_node(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        if node.op in ("If", "While"):
            for body in node.attrs.values():
                yield from _every_node(body)


def _variable(plan: Plan, name: str) -> Iterator[str]:
    choice, layout, home = plan._rationale.choices[name], plan._candidate.layouts[name], homes_in(plan).get(name)
    where = _listed(" on ", [f"cpu:{device}" for device in home.devices]) if home else ""
    yield f"{name!r} has the layout {layout!r}{where}, because {choice.why}."
    if layout == "single" and name in plan.placement:
        yield f"It is on that device because {insight.reason(plan, name)}."
    yield f"With its slots, and {counted(plan._candidate.replicas, 'replica')}, each layout would take:"
    for other, (nbytes, seconds) in choice.costs.items():
        time = "" if seconds is None else f", about {format_seconds(seconds)} a step for lookups and updates"
        yield f"  {'*' if other == layout else ' '} {other:<8} {format_bytes(nbytes):>10} on a device{time}"


def _node(plan: Plan, found: Sequence[Node]) -> Iterator[str]:
    node, device = found[0], plan.placement[found[0].name]
    if len(found) > 1:
        yield _listed(f"It runs as {len(found)} duplicates: ", [f"{n.name} on {plan.placement[n.name]}" for n in found])
    yield f"{node.name!r}, a {node.op}{at(node.source)}, is on {device}, because {insight.reason(plan, node.name)}."
    for span in insight.timeline(plan)[device]:
        if span.name == node.name and span.stop > span.start:
            start, length = map(format_seconds, (span.start, span.stop - span.start))
            yield f"It starts {start} into the step and takes {length}."
    if not is_free(node) and node.name in plan.graph and len(plan.subgraphs) > 1:
        yield "On each device, its inputs and outputs would cross between devices as follows:"
        yield from _some(list(_crossings(plan, node)))


def _crossings(plan: Plan, node: Node) -> Iterator[str]:
    """For its own device, its neighbours' and one other: what would be sent if only this node moved there."""
    sizes, names = Sizes([plan.graph]), list(plan.subgraphs)
    ends = {(value, plan.placement[value.node.name]) for value in node.inputs if not is_free(value.node)}
    ends |= {(v, plan.placement[other.name]) for other in plan.graph.nodes for v in other.inputs if v.node is node}
    near = {device for _, device in ends}
    far = [name for name in names if name not in near]
    for device in dict.fromkeys([plan.placement[node.name], *(name for name in names if name in near), *far[:1]]):
        nbytes, seconds = 0, 0.0
        for size, other in sorted((sizes.nbytes(value), names.index(end)) for value, end in ends if end != device):
            link = plan._hardware.link(names.index(device), other)
            busy = sum(message_seconds(1, size, plan._hardware, names.index(device), other))
            flight = link.latency + size / link.bandwidth * (link is not plan._hardware.within_host)
            nbytes, seconds = nbytes + size, seconds + busy + flight
        mark = "*" if device == plan.placement[node.name] else " "
        yield f"  {mark} {device:<8} {format_bytes(nbytes):>10}, about {format_seconds(seconds)}"


def _whole_plan(plan: Plan) -> Iterator[str]:
    rationale, step = plan._rationale, format_seconds(plan.estimate.step_seconds)
    yield f"The plan takes about {step} a step, and was chosen because {rationale.why}."
    if rationale.options:
        yield "The other candidates:"
        yield from _some([f"  {format_seconds(o.seconds):>9} ({o.status})  {o.summary}" for o in rationale.options])
