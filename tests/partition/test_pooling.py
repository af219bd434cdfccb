"""Bags in a table that lives on one device: the answer of plain arrays, from messages that hold a row for each bag."""

import numpy as np
import pytest

import sparcel as sp

RNG = np.random.default_rng(0)
EXAMPLES, LENGTH, WIDTH = 24, 20, 32
PARAMS = {"table": RNG.normal(size=(5000, WIDTH)) / 5, "w": RNG.normal(size=WIDTH)}
ALL_ROWS = EXAMPLES * LENGTH * WIDTH * 8  # bytes


def make_batch(examples=EXAMPLES):
    offsets = np.concatenate([[0], np.cumsum(RNG.integers(0, 2 * LENGTH, examples))])
    return {
        "ids": RNG.integers(-50, 5000, (examples, LENGTH)),
        "weights": RNG.random((examples, LENGTH)),
        "bag": sp.Ragged(RNG.integers(5000, size=offsets[-1]), offsets),
        "counts": sp.Ragged(RNG.random(offsets[-1]), offsets),
    }


def in_a_branch(table, b):
    return sp.cond(b["weights"].sum() > 0, lambda: table[b["ids"]].sum(1), lambda: table[b["ids"][:, 0]])


def pinned(table, b):
    rows = table[b["ids"]]
    with sp.device("cpu:1"):
        return rows.sum(1)


POOLED = {
    "a mean": lambda table, b: table[b["ids"]].mean(1),
    "a weighted sum": lambda table, b: (table[b["ids"]] * b["weights"][..., None]).sum(1),
    "a masked sum": lambda table, b: np.where(b["ids"][..., None] > 9, table[b["ids"]], 0).sum(1),
    "a product with weights": lambda table, b: np.einsum("bk,bkd->bd", b["weights"], table[b["ids"]]),
    "a ragged mean": lambda table, b: sp.nn.bag(table, b["bag"], "mean"),
    "a weighted bag": lambda table, b: sp.nn.bag(table, b["bag"], weights=b["counts"]),
    "two lookups": lambda table, b: table[b["ids"]].sum(1) * table[b["ids"][:, 0]],
}
OTHERS = {
    "rows that the gradient reads": lambda table, b: np.tanh(table[b["ids"]]).max(1),
    "a ragged maximum": lambda table, b: sp.nn.bag(table, b["bag"], "max"),
    "a sum over the batch too": lambda table, b: table[b["ids"]].mean((0, 1)) * b["weights"][:, :1],
    "in a branch": in_a_branch,
    "a pinned sum": pinned,
}


def trained(pooling, batch, devices, **strategy):
    """The plan of one step, which must move the parameters as the gradient on plain arrays says."""

    def loss(p, b):
        return np.mean(np.tanh(pooling(p["table"], b) @ p["w"]))

    options = {"devices": sp.Cluster.inline(devices), "strategy": sp.Strategy(layouts={"table": "single"}, **strategy)}
    with sp.Trainer(loss, PARAMS, sp.optim.SGD(1), **options) as trainer:
        assert trainer.step(batch) == pytest.approx(loss(PARAMS, batch))
        for name, gradient in sp.grad(loss)(PARAMS, batch).items():
            np.testing.assert_allclose(trainer.params[name], PARAMS[name] - np.asarray(gradient), atol=1e-12)
        return trainer.plan


@pytest.mark.parametrize(("devices", "microbatches"), [(2, 1), (3, 2)])
@pytest.mark.parametrize("name", POOLED)
def test_a_bag_travels_as_one_row(name, devices, microbatches):
    plan = trained(POOLED[name], make_batch(), devices, replicas=devices, microbatches=microbatches)
    sent = [value for graph in plan.subgraphs.values() for n in graph.nodes if n.op == "Send" for value in n.inputs]
    assert all(len(value.shape) < 3 or 1 in value.shape for value in sent)
    assert plan.estimate.bytes_sent < ALL_ROWS / 3


@pytest.mark.parametrize(("examples", "replicas"), [(2, 4), (EXAMPLES, 2), (EXAMPLES, 1)])
@pytest.mark.parametrize("name", POOLED | OTHERS)
def test_any_pooling_gives_the_one_device_answer(name, examples, replicas):
    trained((POOLED | OTHERS)[name], make_batch(examples), 4, replicas=replicas)


@pytest.mark.parametrize("name", ["a mean", "a ragged mean"])
def test_a_bags_ids_go_straight_to_its_table(name):
    plan = trained(POOLED[name], make_batch(), 3, replicas=3)
    checks = [plan.placement[node.name] for node in plan.graph.nodes if node.op == "CheckIds"]
    assert checks == [plan.placement["table"]] * 3


def test_a_table_serves_every_replica_before_it_hears_from_any():
    plan = trained(OTHERS["rows that the gradient reads"], make_batch(), 3, replicas=3)
    ops = [node.op for node in plan.subgraphs[plan.placement["table"]].nodes]
    assert ops[: ops.index("Recv")].count("Gather") == 3


def test_a_pinned_sum_stays_where_it_is():
    def both_pinned(table, b):
        with sp.device("cpu:0"):
            rows = table[b["ids"]]
        with sp.device("cpu:1"):
            return rows.sum(1)

    plan = trained(both_pinned, make_batch(), 2, replicas=2)
    sums = [node for node in plan.graph.nodes if node.op == "Sum" and node.inputs[0].node.op == "Gather"]
    assert [plan.placement[node.name] for node in sums] == ["cpu:1", "cpu:1"]


def homes_for(lengths):
    """The devices of like tables, whose bags have these lengths."""

    def loss(tables, ids):
        return sum((table[mine].sum(1) ** 2).mean() for table, mine in zip(tables, ids, strict=True))

    tables, ids = [PARAMS["table"]] * len(lengths), [np.zeros((EXAMPLES, length), int) for length in lengths]
    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(2, layouts={"*": "single"})}
    with sp.Trainer(loss, tables, sp.optim.SGD(0.1), **options) as trainer:
        trainer.step(ids)
        return [trainer.plan.placement[str(k)] for k in range(len(tables))]


def test_the_busiest_tables_go_to_different_devices():
    homes = homes_for([40, 2, 40, 2])
    assert homes[0] != homes[2] and homes[1] != homes[3]


def test_one_busy_table_does_not_drive_all_others_to_one_device():
    homes = homes_for([40, 2, 2, 2, 2, 2])
    assert homes.count("cpu:0") == homes.count("cpu:1")
