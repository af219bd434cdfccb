"""Loops that go through the same rounds become one, as a loop and the rerun that its gradient starts with do.

Two inputs are taken to be equal in every round if they start equal, until the body is seen to set them apart.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from sparcel.graph.bodies import returned, taking, with_results
from sparcel.graph.ir import Graph, Node, Value, ancestors, computation, copy_node, rebuild, results, unused


class _Joined(NamedTuple):
    """A While that carries each distinct input once. `places` has where each loop's inputs stand among those."""

    firsts: Sequence[Value]
    bodies: Mapping[str, Graph]
    places: Mapping[Node, Sequence[int]]


def join_loops(graph: Graph) -> Graph:
    """In bodies too. A joined loop has the name and the place of the first of its loops."""
    if not any(node.op in ("If", "While") for node in graph.nodes):
        return graph
    joined, made = _joinable(graph), dict[Node, Sequence[Value]]()

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if node in made or node.op not in ("If", "While"):
            return made.get(node)
        firsts, bodies, places = joined.get(node) or _Joined(node.inputs, node.attrs, {})
        own, name = dict(zip(node.inputs, inputs, strict=True)), unused(f"{node.name}/first", graph)
        given = [own.get(x) or copy_node(new, x.node, (), name=name).outputs[0] for x in firsts]
        lasts = copy_node(new, node, given, attrs={key: join_loops(body) for key, body in bodies.items()}).outputs
        made.update({loop: [lasts[k] for k in mine[: len(loop.outputs)]] for loop, mine in places.items()})
        return made.get(node, lasts)

    new, count = rebuild(graph, rewrite, [*graph.outputs, *graph.inputs]), len(graph.outputs)
    new.outputs, new.inputs = new.outputs[:count], new.outputs[count:]  # a body keeps the inputs that it ignores
    return new


def _joinable(graph: Graph) -> dict[Node, _Joined]:
    """By their first loop. A later one may need only constants besides that one's inputs, so it can move up to it."""
    readers, found = defaultdict[Value, list[Node]](list), dict[Node, _Joined]()
    for loop in (node for node in ancestors(graph, results(graph)) if node.op == "While"):
        needed = [value for value in loop.inputs if value.node.op != "Const"]
        # A loop to join reads all of these, so it is enough to try the readers of one.
        for first in min(map(readers.__getitem__, needed), key=len, default=()):
            if first.device == loop.device and {*first.inputs}.issuperset(needed):
                earlier = found[first].places if first in found else [first]
                if joined := _join([*earlier, loop]):
                    found[first] = joined
                    break
        else:
            for value in dict.fromkeys(needed):
                readers[value].append(loop)
    return found


def _join(loops: Sequence[Node]) -> _Joined | None:
    """None unless their tests are equal."""
    firsts = {(loop, k): x for loop in loops for k, x in enumerate(loop.inputs)}
    arguments = {(loop, k): loop.attrs["body"].inputs[k] for loop, k in firsts}
    starts = (computation(x.node, ()) if x.node.op == "Const" else x for x in firsts.values())
    numbers = _numbered(zip(starts, (argument.shape for argument in arguments.values()), strict=True))
    while True:
        distinct = list(dict(zip(numbers, firsts, strict=True)).values())
        numbered = iter(numbers)
        places = {loop: [next(numbered) for _ in loop.inputs] for loop in loops}
        body, cond = (taking([arguments[place] for place in distinct]) for _ in range(2))
        following = {place: body.inputs[number] for place, number in zip(firsts, numbers, strict=True)}
        for loop, nexts in _copied(body, "body", places).items():
            following.update({(loop, k): value for k, value in enumerate(nexts)})
        numbers, before = _numbered(zip(numbers, following.values(), strict=True)), numbers
        if numbers == before:
            break
    test, *others = {pred for (pred,) in _copied(cond, "cond", places).values()}
    bodies = {"cond": with_results(cond, [test]), "body": with_results(body, [following[place] for place in distinct])}
    return None if others else _Joined([firsts[place] for place in distinct], bodies, places)


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _copied(target: Graph, part: str, places: Mapping[Node, Sequence[int]]) -> dict[Node, list[Value]]:
    """The results of each loop's test or body, on the inputs of `target`. Equal nodes are added to it once."""
    seen, found = dict[Hashable, Sequence[Value]](), {}
    for loop, mine in places.items():
        graph = loop.attrs[part]
        values = {value: target.inputs[k] for value, k in zip(graph.inputs, mine, strict=True)}
        for node in graph.nodes:
            if node.op not in ("_Arg", "_Retval"):
                inputs = [values[value] for value in node.inputs]
                if (key := computation(node, inputs)) not in seen:
                    seen[key] = copy_node(target, node, inputs).outputs
                values.update(zip(node.outputs, seen[key], strict=True))
        found[loop] = [values[value] for value in returned(graph)]
    return found
