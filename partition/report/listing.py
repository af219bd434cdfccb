"""The devices' nodes as the page lists them: numbered in one sequence, with the bodies of control flow opened up."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparcel.graph.errors import printable
from sparcel.graph.ir import Graph, Node, bodies_of
from sparcel.graph.ops.lookup import SEGMENTS
from sparcel.graph.registry import OPS
from sparcel.graph.types import type_of
from sparcel.partition import insight
from sparcel.partition.report.folding import Entry, fold
from sparcel.partition.simulator import Span

if TYPE_CHECKING:
    from sparcel.partition.plan import Plan

Timeline = Mapping[str, Sequence[Span]]

_KINDS = {"Send": "send", "Report": "send", "Recv": "receive", "Feed": "receive"}
_KINDS |= {"SparseApply": "update", "Commit": "update"} | dict.fromkeys(["Input", "Const", "Variable"], "source")
_KINDS |= dict.fromkeys(["Gather", "Scatter", *SEGMENTS, "MergeRows", "Route", "Serve", "Stitch", "Deal"], "lookup")
_SHOWN_TYPES = 4


def opened(graph: Graph, arguments: Sequence[Node] = ()) -> Iterator[tuple[Node, list[Node]]]:
    """Each node, with those that it reads. An If or a While comes after the nodes of its bodies."""

    def maker(node: Node) -> Node:
        node = node.inputs[0].node if node.op == "_Retval" else node
        return arguments[node.attrs["index"]] if node.op == "_Arg" else node

    for node in graph.nodes:
        if node.op not in ("_Arg", "_Retval"):
            reads = [maker(value.node) for value in node.inputs]
            for body in bodies_of(node).values() if node.op in ("If", "While") else ():
                inside = dict(opened(body, reads[node.op == "If" :]))
                yield from inside.items()
                reads += [value.node for end in body.outputs for value in end.node.inputs if value.node in inside]
            yield node, [*reads, *node.control]


class Listing:
    """Devices are included, from the first on, while their nodes number at most `room`.

    Texts that repeat are stored once, in `texts`. `items` holds each included device's folded nodes.
    """

    def __init__(self, plan: Plan, timeline: Timeline, room: int) -> None:
        self._plan, self._devices, self._sizes = plan, list(plan.subgraphs), insight.message_bytes(plan)
        self._numbers: dict[Node, int] = {}
        self.by_name: dict[str, dict[str, int]] = {}
        self.texts: dict[str, int] = {}
        self.rows: list[list[Any]] = []
        self.items: dict[str, list[Any]] = {}
        programs = {}
        for device, graph in plan.subgraphs.items():
            program = dict(opened(graph))
            if self._numbers and len(self._numbers) + len(program) > room:
                break
            self._numbers |= {node: len(self._numbers) + k for k, node in enumerate(program)}
            programs[device], self.by_name[device] = program, {node.name: self._numbers[node] for node in program}
        self._sends = {node.attrs["key"]: number for node, number in self._numbers.items() if node.op == "Send"}
        for k, (device, program) in enumerate(programs.items()):
            spans, stop, entries = {span.name: span for span in timeline[device]}, 0.0, []
            for node, reads in program.items():
                start, stop = spans[node.name][2:] if node.name in spans else (stop, stop)
                entries.append(self._add(node, reads, k, start, stop))
            self.items[device] = fold(entries)

    def spans(self, timeline: Timeline) -> list[list[Any]]:
        """Each gives its node's number, or a name if it is no node."""
        return [
            [k, round(start, 9), round(stop, 9), _kind(name, op), numbers.get(name, printable(name))]
            for k, (device, numbers) in enumerate(self.by_name.items())
            for name, op, start, stop in timeline.get(device, ())
            if stop > start
        ]

    def _add(self, node: Node, reads: Sequence[Node], device: int, start: float, stop: float) -> Entry:
        inputs, peer, size = list(dict.fromkeys(self._numbers[other] for other in reads)), None, None
        if node.op in ("Send", "Recv"):
            peer, size = self._devices[node.attrs["peer"]], self._sizes.get(node.attrs["key"], 0)
            inputs += [self._sends[node.attrs["key"]]] if node.op == "Recv" and peer in self.by_name else []
            reason = f"{peer} {'needs' if node.op == 'Send' else 'computes'} these values"
        else:
            reason = insight.reason(self._plan, node.name)
        types = [str(type_of(value)) for value in node.outputs[:_SHOWN_TYPES]]
        types += ["..."] * (len(node.outputs) > _SHOWN_TYPES)
        entry = Entry(
            len(self.rows), printable(node.name), node.op, _kind(node.name, node.op), stop - start, peer, size
        )
        texts = (node.op, entry.kind, ", ".join(types), reason, node.source or "", peer or "")
        numbered = [self.texts.setdefault(text, len(self.texts)) for text in texts]
        self.rows.append([entry.name, device, round(start, 9), round(stop, 9), inputs, size, *numbered])
        return entry


def _kind(name: str, op: str) -> str:
    """What decides a node's colour."""
    if op == "Concat" and "/aggr_concat" in name:
        return "concat"
    return _KINDS.get(op, "product" if op in OPS and OPS[op].flops else "compute")
