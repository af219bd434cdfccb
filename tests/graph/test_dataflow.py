"""Switch/Merge and frames: building them, running them with dead values, and rewriting them to If and While."""

import random
from contextlib import nullcontext

import numpy as np
import pytest

import sparcel as sp
from sparcel.graph import CondBuilder, Graph, add_gradients, evaluate, functionalize, lower_control_flow
from sparcel.graph.ir import add_node, copy_node
from sparcel.graph.verify import verify


def every_node(graph):
    for node in graph.nodes:
        yield node
        for attr in node.attrs.values():
            if isinstance(attr, Graph):
                yield from every_node(attr)


def ops(graph):
    return [node.op for node in every_node(graph)]


def add(graph, op, *inputs, name=None, control=(), device=None, **attrs):
    return add_node(graph, op, inputs, attrs, name=name, control=control, device=device).outputs[0]


def constant(graph, value, *control):
    return add(graph, "Const", value=np.array(value), shape=(), control=control)


@pytest.fixture
def graph():
    return sp.trace(lambda x, p, q: x, 1.0, True, True)


def at(graph, fetch, **feeds):
    """The value, which must be the same before and after functionalize."""
    feeds = {"x": 4.0, "p": True, "q": True} | feeds
    verify(graph)
    functional = functionalize(graph)
    verify(functional)
    assert not {"Switch", "Merge", "Enter"} & set(ops(functional))
    [before], [after] = (evaluate(g, feeds, [getattr(fetch, "name", fetch)]) for g in (graph, functional))
    assert before == after
    return before


def test_the_builder_makes_the_stated_nodes(graph):
    builder = CondBuilder(graph, "c", "p", "cpu:1")
    if_false, if_true = builder.add_input("x", "x", "cpu:2")
    merged = builder.add_output("y", if_false, if_true)
    made = {n.name: (n.op, [x.name for x in n.inputs], n.device) for n in graph.nodes if n.name.startswith("c/")}
    assert made == {
        "c/pred": ("Identity", ["p"], "cpu:1"),
        "c/switch_pred": ("Switch", ["c/pred", "c/pred"], "cpu:1"),
        "c/switch_f": ("Identity", ["c/switch_pred"], "cpu:1"),
        "c/switch_t": ("Identity", ["c/switch_pred:1"], "cpu:1"),
        "c/merge_pred": ("Merge", ["c/switch_f", "c/switch_t"], "cpu:1"),
        "c/x": ("Switch", ["x", "c/pred"], "cpu:2"),
        "c/y": ("Merge", ["c/x", "c/x:1"], "cpu:1"),
    }
    assert builder.control_successor is graph["c/merge_pred"]
    assert builder.control_successor.control == (merged.node,)
    verify(graph)


def test_names_stay_unique_and_successors_stay_in_order(graph):
    first, second = CondBuilder(graph, "c", "p"), CondBuilder(graph, "c", "q")
    after = add(graph, "Neg", graph["x"].outputs[0], control=[first.control_successor])
    first.add_output("pred", *first.add_input("pred", "x"))
    assert second.pred is not first.pred
    assert at(graph, after) == -4
    with pytest.raises(sp.GraphError, match="'c/merge_pred' feeds into itself"):
        first.add_output("late", after, after)


def test_only_the_side_taken_is_alive(graph):
    builder = CondBuilder(graph, "c", "p")
    root = add(graph, "Sqrt", builder.add_input("x", "x")[1])
    merged = builder.add_output("y", constant(graph, -1.0, builder.switch_f), root)
    assert (at(graph, merged), at(graph, merged, p=False)) == (2, -1)
    assert evaluate(graph, {"x": 1.0, "p": True}, ["c/y:1"]) == [1]
    with pytest.raises(sp.StepError, match="dead"):
        evaluate(graph, {"x": 1.0, "p": False}, [root])
    graph.outputs = list(merged.node.outputs)
    assert evaluate(functionalize(graph), {"x": 1.0, "p": False}) == [-1, 0]


def test_a_branch_may_use_its_own_conditionals_result(graph):
    """As a conditional's gradient does. One If would be a cycle, so there are two."""
    outer, x = CondBuilder(graph, "outer", "p"), graph["x"].outputs[0]
    plain, x_inside = outer.add_input("x", x)
    inner = CondBuilder(graph, "inner", outer.add_input("q", "q")[1])
    if_false, if_true = inner.add_input("x", x_inside)
    root = add(graph, "Sqrt", if_true)
    first = outer.add_output("y", plain, inner.add_output("y", if_false, root))
    plain, again = outer.add_input("again", add(graph, "Neg", first))
    if_false, if_true = inner.add_input("again", again)
    product = add(graph, "Mul", add(graph, "Add", if_true, constant(graph, 10.0, inner.switch_t)), root)
    second = outer.add_output("z", plain, inner.add_output("z", if_false, product))
    assert [at(graph, second, p=p, q=q) for p in (True, False) for q in (True, False)] == [16, -4, -4, -4]


def test_devices_survive(graph):
    builder = CondBuilder(graph, "c", "p", "cpu:1")
    if_false, if_true = builder.add_input("x", "x", "cpu:2")
    graph.outputs = [builder.add_output("y", if_false, add(graph, "Sqrt", if_true, name="root", device="cpu:3"))]
    devices = {node.name: node.device for node in every_node(functionalize(graph))}
    assert [devices[name] for name in ("c/If", "c/y", "c/x", "root")] == ["cpu:1", "cpu:1", "cpu:2", "cpu:3"]
    with sp.Session(graph, devices=sp.Cluster.inline(4)) as session:
        assert [session.run({"x": 9.0, "p": p})[0] for p in (True, False)] == [3, 9]


def test_malformed_conditionals_are_refused(graph):
    first, second = CondBuilder(graph, "a", "p"), CondBuilder(graph, "b", "q")
    first.add_output("mixed", first.add_input("x", "x")[0], second.add_input("x", "x")[1])
    with pytest.raises(sp.GraphError, match="Merge node 'a/mixed' must take one value from each side"):
        functionalize(graph)
    with pytest.raises(sp.GraphError, match="more than one input that is alive"):
        evaluate(graph, {"x": 1.0, "p": False, "q": True}, ["a/mixed"])


def test_a_node_on_both_sides_is_refused(graph):
    add(graph, "Add", *CondBuilder(graph, "c", "p").add_input("x", "x"), name="both")
    with pytest.raises(sp.GraphError, match="Add node 'both' needs both sides"):
        functionalize(graph)


def test_a_predicate_is_one_boolean(graph):
    with pytest.raises(sp.GraphError, match="one boolean"):
        CondBuilder(graph, "c", "x")
    assert "c/pred" not in graph


def test_a_cycle_in_the_input_is_named(graph):
    first = add(graph, "Neg", graph["x"].outputs[0], name="first")
    second = add(graph, "Sqrt", first, name="second")
    add(graph, "Abs", second, name="behind")
    first.node.inputs = (second,)
    with pytest.raises(sp.GraphError, match=r"(Neg node 'first'|Sqrt node 'second') feeds into itself"):
        functionalize(graph)


def doubling():
    return lower_control_flow(
        sp.trace(lambda x, limit: sp.while_loop(lambda v: v < limit, lambda v: 2 * v, x), 1.0, 1.0)
    )


def test_a_cycle_made_by_the_rewrite_is_named():
    graph = doubling()
    enter = next(node for node in graph.nodes if node.op == "Enter")
    add(graph, "Enter", add(graph, "Neg", graph.outputs[0], name="between"), **enter.attrs)
    with pytest.raises(sp.GraphError, match=r"cycle: (Neg|Enter) node .* feeds into itself"):
        functionalize(graph)


def test_a_value_must_enter_a_loop():
    graph = doubling()
    product = next(node for node in graph.nodes if node.op == "Mul")
    product.inputs = (graph["limit"].outputs[0], product.inputs[1])
    with pytest.raises(sp.GraphError, match=r"Mul node .* different frames"):
        functionalize(graph)


def test_a_loop_keeps_its_back_edges_in_a_file(tmp_path):
    doubling().save(tmp_path / "loop")
    assert evaluate(sp.load(tmp_path / "loop"), {"x": 1.0, "limit": 100.0}) == [128]


def random_program(seed):
    """Nested conditionals, loops and scans with random pins. It is the same function each time it is called."""

    def block(seed, values, depth):
        rng, values = random.Random(seed), list(values)
        for _ in range(rng.randint(1, 3)):
            a, b, form = rng.choice(values), rng.choice(values), rng.randrange(6 if depth else 3)
            seeds, seen = [rng.random(), rng.random()], tuple(values)

            def inside(k, *more, seeds=seeds, seen=seen):
                return block(seeds[k], [*seen, *more], depth - 1)

            with sp.device(f"cpu:{rng.randrange(3)}") if rng.random() < 0.2 else nullcontext():
                if form < 3:
                    values.append([np.sin(a) + b, a * np.cos(b), np.ones(3)][form])
                elif form == 3:
                    values += sp.cond(a.sum() > b[0], lambda a=a: (inside(0), a), lambda: (np.ones(3), inside(1)))
                elif form == 4:
                    limit = np.floor(3 * np.abs(np.sin(b[0])))
                    loop = sp.while_loop(
                        lambda c, limit=limit: c[0] < limit, lambda c: (c[0] + 1, inside(0, c[1])), (0, a)
                    )
                    values.append(loop[1])
                else:
                    last, ys = sp.scan(lambda c, x: (inside(0, c * x), c[0]), a, b)
                    values.append(last + ys)
        return values[-1] * 0.5 + rng.choice(values)

    return lambda x, y: block(seed, [x, y], 3).sum()


def shuffled(graph, rng):
    """The same nodes, added in another order."""
    new, waiting = Graph(), list(graph.nodes)
    while waiting:
        node = rng.choice([n for n in waiting if all(x.name in new for x in [*(v.node for v in n.inputs), *n.control])])
        waiting.remove(node)
        inputs = [new[value.node.name].outputs[value.port] for value in node.inputs]
        copy_node(new, node, inputs, control=[new[other.name] for other in node.control])
    new.outputs = [new[value.node.name].outputs[value.port] for value in graph.outputs]
    return new


@pytest.mark.parametrize("seed", range(25))
def test_lowering_and_functionalizing_keep_values_and_gradients(seed):
    program, rng = random_program(seed), np.random.default_rng(seed)
    graph = sp.trace(program, np.ones(3), np.ones(3))
    graph.outputs += add_gradients(graph, graph.outputs, graph.inputs)
    lowered = lower_control_flow(graph)
    again = functionalize(lowered)
    verify(lowered), verify(again)
    assert not {"If", "While"} & set(ops(lowered)) and not {"Switch", "Merge", "Enter"} & set(ops(again))
    assert {node.device for node in every_node(again)} <= {node.device for node in every_node(graph)}
    for _ in range(2):
        feeds = {"x": rng.normal(size=3), "y": rng.normal(size=3)}
        expected = evaluate(graph, feeds)
        np.testing.assert_allclose(expected[0], program(**feeds))
        for rewritten in (lowered, again):
            for found, wanted in zip(evaluate(rewritten, feeds), expected, strict=True):
                np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("seed", range(8))
def test_the_result_does_not_depend_on_the_order_of_nodes(seed):
    lowered = lower_control_flow(sp.trace(random_program(seed), np.ones(3), np.ones(3)))
    texts = [[repr(n) for n in every_node(functionalize(g))] for g in (lowered, shuffled(lowered, random.Random(seed)))]
    assert texts[0] == texts[1]
