"""Each pass alone, against the reference interpreter on the one-device graph."""

from itertools import product

import numpy as np
import pytest
from programs import assert_close, draw_program

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.graph.arguments import take_apart
from sparcel.graph.ir import Graph, add_node, rebuild
from sparcel.graph.simplify import simplify
from sparcel.graph.verify import verify
from sparcel.partition.aggregate import aggregate
from sparcel.partition.cut import cut
from sparcel.partition.duplicate import duplicate
from sparcel.partition.strategy import Candidate

LAYOUTS = ["single", "mirrored", "rows"]


def traced_program(seed):
    program = draw_program(seed)
    params = {name: sp.init.normal(value.shape, dtype=np.float64) for name, value in program.params.items()}
    graph = sp.trace(
        lambda p, batch: sp.value_and_grad(program.loss, has_aux=True)(p, batch), params, program.batches[0]
    )
    return graph, take_apart(program.batches[0], "batch").sharing().feeds


@pytest.mark.parametrize("seed", range(24))
def test_every_pass_keeps_the_graph_valid_and_its_values(seed):
    graph, feeds = traced_program(seed)
    before, wanted = str(graph), evaluate(graph, feeds)
    simple = simplify(graph)
    variables = [node for node in simple.nodes if node.op == "Variable"]
    layouts = {node.name: LAYOUTS[(seed + k) % 3 if node.outputs[0].shape else 1] for k, node in enumerate(variables)}
    duplicated = duplicate(simple, Candidate(3, 3, 3 * (1 + seed % 2), layouts))
    for stage in (simple, duplicated.graph, aggregate(duplicated).graph):
        verify(stage)
        assert_close(evaluate(stage, feeds), wanted)
    assert str(graph) == before


def trained_plan(devices, layout):
    def loss(p, b):
        return (p["user"][b["user"]] * p["item"][b["item"]]).sum() + p["item"][b["other"]].sum()

    params, ids = {"user": np.ones((9, 2)), "item": np.ones((5, 2), np.float32)}, np.arange(8) % 5
    strategy = sp.Strategy(devices, layouts={"*": layout})
    with sp.Trainer(
        loss, params, sp.optim.Adagrad(1), devices=sp.Cluster.inline(devices), strategy=strategy
    ) as trainer:
        trainer.step({"user": ids, "item": ids, "other": np.stack([ids, ids], 1)})
        return trainer.plan


@pytest.mark.parametrize(("devices", "layout"), list(product([2, 3], LAYOUTS)))
def test_each_apply_node_has_its_two_concat_nodes_on_its_device(devices, layout):
    plan = trained_plan(devices, layout)
    applies = [node for node in plan.graph.nodes if node.op == "SparseApply"]
    assert len(applies) == 2 * (1 if layout == "single" else devices)
    for node in applies:
        rows, ids = plan.graph[f"{node.name}/aggr_concat"], plan.graph[f"{node.name}/aggr_concat2"]
        assert node.inputs[-2:] == (ids.outputs[0], rows.outputs[0])
        assert (ids.outputs[0].dtype, rows.outputs[0].dtype) == (np.int64, node.outputs[0].dtype)
        for concat in (rows, ids):
            assert plan.placement[concat.name] == plan.placement[node.name]
            assert [value.name.partition("/")[0] for value in concat.inputs] == [f"replica_{k}" for k in range(devices)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_cut_puts_each_node_on_its_device_and_pairs_every_send(layout):
    plan = trained_plan(3, layout)
    messages = {"Send": set(), "Recv": set()}
    found = {}
    for device, (name, graph) in enumerate(plan.subgraphs.items()):
        verify(graph)
        for node in graph.nodes:
            if node.op in messages:
                ends = (device, node.attrs["peer"])
                messages[node.op].add((node.attrs["key"], ends if node.op == "Send" else ends[::-1]))
            else:
                found[node.name] = name
    assert found == dict(plan.placement)
    assert messages["Send"] == messages["Recv"] != set()


def test_messages_do_not_multiply_with_tables():
    def sends(tables):
        params = [sp.init.zeros((100, 2))] * tables
        graph = sp.trace(lambda p, ids: sum(table[ids].sum() for table in p), params, np.arange(8))
        plan = sp.plan(graph, 4, sp.Strategy(4, layouts={"*": "rows"}))
        return sum(node.op == "Send" for graph in plan.subgraphs.values() for node in graph.nodes)

    assert sends(10) == sends(1)


def test_a_control_edge_between_devices_is_an_empty_message():
    graph = Graph()
    x = add_node(graph, "Input", (), {"shape": (), "dtype": np.dtype(float)}, name="x")
    later = add_node(graph, "Const", (), {"value": np.ones(()), "shape": ()}, name="later", control=[x])
    graph.outputs = list(later.outputs)
    first, second = cut(rebuild(graph), {"x": 0, "later": 1}, {}, 2)
    assert [(node.op, node.inputs) for node in first.nodes] == [("Input", ()), ("Send", ())]
    assert [node.op for node in second["later"].control] == ["Recv"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gradient_may_come_from_any_port_of_a_node(layout):
    """Reading `.indices` and `.values` gives outputs 0 and 1, of different dtypes, of one node."""
    optimizer = sp.optim.SGD(1)

    def step(table, ids):
        merged = sp.grad(lambda t: t[ids].sum())(table)
        gradient = sp.SparseRows(merged.indices, merged.values, merged.shape)
        return optimizer.update(table, gradient, optimizer.init(table))[0], None

    strategy = sp.Strategy(2, layouts={"*": layout})
    with sp.Job(step, np.zeros((4, 1), np.float32), devices=sp.Cluster.inline(2), strategy=strategy) as job:
        job.step(np.array([3, 1, 3]))
        assert np.asarray(job.state).ravel().tolist() == [0, -1, 0, -2]


def test_duplicates_and_gradients_of_a_pinned_node_share_its_pin():
    def loss(w, x):
        with sp.device("cpu:2"):
            h = np.tanh(x @ w)
        return h.sum()

    plan = sp.plan(sp.trace(sp.grad(loss), sp.init.zeros((3, 3)), np.ones((6, 3), np.float32)), 3, sp.Strategy(3))
    products = [node.name for node in plan.graph.nodes if node.op in ("Contract", "Tanh")]
    assert len(products) == 9 and {plan.placement[name] for name in products} == {"cpu:2"}


def test_a_deep_graph_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = np.sin(x)
        return x.sum()

    x = np.ones(4)
    plan = sp.plan(sp.trace(sp.grad(chain), x), 2, sp.Strategy(2))
    assert_close(evaluate(plan.graph, {"x": x})[0], sp.grad(chain)(x))
