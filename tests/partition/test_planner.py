"""What the planner chooses. Nothing is run, unless a test says so."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from planning import network, planned, step_graph, tables

import sparcel as sp
from sparcel.partition import place, planner
from sparcel.partition.devices import Host, Link, uniform
from sparcel.partition.plan import homes_in


def apart(count):
    return replace(uniform(count), devices=tuple(replace(d, host=d.name) for d in uniform(count).devices))


def used(plan, op):
    return {plan.placement[node.name] for node in plan.graph.nodes if node.op == op}


def branches(count=4, size=512):
    """Products that do not depend on each other, with no batch to split."""
    weights = [sp.init.normal((size, size)) for _ in range(count)]
    return sp.trace(lambda ws: sum((w @ w @ w).sum() for w in ws), weights)


def test_large_tables_go_by_rows_and_small_ones_are_mirrored():
    plan = planned(tables((10**7, 10), batch=8192, width=64), 4)
    assert (plan.layouts["tables/0"], plan.layouts["tables/1"]) == ("rows", "mirrored")
    homes = homes_in(plan)
    assert homes["tables/0"].devices == homes["tables/1"].devices == (0, 1, 2, 3)
    assert homes["optimizer/slots/tables/0/squares"] == homes["tables/0"]


def test_a_network_with_a_large_batch_is_mirrored():
    homes = homes_in(planned(network(2, 256, 8192), 4))
    assert {(home.layout, home.devices) for home in homes.values()} == {("mirrored", (0, 1, 2, 3))}


@pytest.mark.parametrize(
    ("rows", "batch", "trial"),
    [
        (1000, 256, True),
        (10**7, 8, True),
        (10**7, 32, False),
        (10**7, 256, False),
        (40_000, 128, True),
        (40_000, 512, False),
    ],
)
def test_a_small_step_is_spread_over_the_devices_only_as_a_trial(rows, batch, trial):
    plan = planned(tables((rows, 10), batch), 2)
    assert ("trial" in plan.explain("tables/0"), plan.layouts["tables/0"] == "rows") == (trial, trial)
    assert (plan.estimate.bytes_sent > 0) == trial


def test_a_strategy_is_obeyed_and_the_first_pattern_wins():
    plan = planned(tables(), 4, replicas=2, layouts={"tables/1": "rows", "tables/*": "single"})
    assert plan.layouts == {"tables/0": "single", "tables/1": "rows", "w": "mirrored"}
    assert {name.split("/")[0] for name in plan.placement if name.startswith("replica_")} == {"replica_0", "replica_1"}


@pytest.mark.parametrize("batch", [4096, 16384])
@pytest.mark.parametrize("rows", [(10**6, 10**5), (10**6, 10**5, 10**4, 3000, 1000, 100) * 4])
def test_a_model_that_mostly_moves_rows_stays_on_one_host(rows, batch):
    assert planned(tables(rows, batch), 2).estimate.bytes_sent > 0
    assert planned(tables(rows, batch), apart(2)).estimate.bytes_sent == 0


def test_stages_on_several_hosts_are_cut_where_little_is_encrypted():
    def branches(p, x):
        return sum(np.tanh(np.tanh(x @ wide) @ narrow @ wide) @ narrow for wide, narrow in p).sum(1)

    layers = [(sp.init.normal((64, 512)), sp.init.normal((512, 64)))] * 7
    graph = sp.trace(branches, layers, np.ones((2048, 64), np.float32))
    strategy = sp.Strategy(1, objective="throughput")
    one, four = (planner.make_plan(graph, apart(count), strategy).estimate.step_seconds for count in (1, 4))
    assert four < 0.4 * one


def test_a_slow_network_makes_fewer_replicas_worthwhile():
    fast = replace(apart(2), between_hosts=uniform(2).within_host)
    slow = replace(fast, between_hosts=Link(1e-2, 1e6, 1e-5))
    model = network(layers=2, batch=1024)
    assert used(planned(model, fast), "Contract") == {"cpu:0", "cpu:1"}
    assert planned(model, slow).estimate.bytes_sent == 0


@pytest.mark.parametrize("model", [tables((10**6, 10**4, 10), 4096), network(2, 512, 8), network(2, 64, 4096)])
def test_no_forced_strategy_has_a_clearly_shorter_estimate(model):
    strategies = [(1, "single"), (2, "single"), (2, "mirrored"), (4, "single"), (4, "mirrored")]
    forced = [planned(model, 4, replicas=count, layouts={"*": layout}) for count, layout in strategies]
    assert planned(model, 4).estimate.step_seconds <= 1.1 * min(plan.estimate.step_seconds for plan in forced)


def test_independent_work_is_spread_over_the_devices():
    plan = sp.plan(branches(), 4)
    assert len(used(plan, "Contract")) == 4
    assert plan.estimate.step_seconds < 0.3 * sp.plan(branches(), 1).estimate.step_seconds


def test_the_faster_device_gets_more():
    devices = tuple(replace(device, host=device.name) for device in uniform(2).devices)
    hardware = replace(uniform(2), devices=devices, hosts={"cpu:1": Host(flops=3 * Host().flops)})
    plan = planner.make_plan(branches(), hardware, sp.Strategy())
    assert [plan.placement[path] for path in plan.layouts].count("cpu:1") == 3


def test_there_is_no_search_where_it_cannot_help(monkeypatch):
    def chain(w):
        return (w @ w @ w @ w @ w).sum()

    monkeypatch.setattr(place, "solve", lambda *_, **__: pytest.fail("it searched"))
    assert len(used(sp.plan(sp.trace(chain, sp.init.normal((512, 512))), 4), "Contract")) == 1
    planned(network(layers=20, width=8), 4, replicas=1)
    planned(tables(batch=4096), 2)


def test_a_plan_that_would_be_too_large_is_offered_and_not_built(monkeypatch):
    monkeypatch.setattr(planner, "_MOST_NODES", 300)
    model = network(layers=3, batch=8192)
    plan, forced = planned(model, 8), planned(model, 8, replicas=8)
    assert len(plan.graph.nodes) < 300 < len(forced.graph.nodes)
    assert "Strategy(replicas=...)" in str(plan)


def test_a_new_batch_size_leaves_the_variables_where_they_are():
    homes = homes_in(planned(tables((10**6, 10), batch=4096), 4))
    later = planner.make_plan(step_graph(*tables((10**6, 10), batch=3)), uniform(4), sp.Strategy(), homes)
    assert homes_in(later) == homes


def pinned_lookups(first, second):
    def loss(table, ids):
        with sp.device(first):
            one = table[ids]
        with sp.device(second):
            other = table[ids + 1]
        return np.sum(one * other)

    return loss, sp.init.normal((100, 4)), np.arange(8)


def test_pins_hold_for_duplicates_and_gradients():
    def loss(p, x):
        with sp.device("cpu:2"):
            hidden = np.tanh(x @ p[0])
        return np.sum(hidden @ p[1])

    plan = planned((loss, [sp.init.normal((4, 4))] * 2, np.ones((9, 4), np.float32)), 3, replicas=3)
    pinned = [node for node in plan.graph.nodes if node.device]
    assert [node.op for node in pinned].count("Contract") == 2 * 3  # the product and its gradient, for each replica
    assert {plan.placement[node.name] for node in pinned} == {"cpu:2"}


def test_a_pinned_lookup_takes_a_single_table_and_its_slots_along():
    homes = homes_in(planned(pinned_lookups("cpu:1", "cpu:1"), 2, layouts={"*": "single"}))
    assert homes["params"].devices == homes["optimizer/slots//squares"].devices == (1,)


def test_pins_that_conflict_through_a_table_are_both_named():
    with pytest.raises(sp.PlacementError, match="must share a device") as error:
        planned(pinned_lookups("cpu:0", "cpu:1"), 2, layouts={"*": "single"})
    message = str(error.value)
    assert "pinned to cpu:0" in message and "pinned to cpu:1" in message and message.count("test_planner.py:") == 2
    assert planned(pinned_lookups("cpu:0", "cpu:1"), 2).layouts != {"params": "single"}


def test_a_pin_to_a_missing_device_names_its_line():
    with pytest.raises(sp.PlacementError, match=r"'cpu:5'.*cpu:0 to cpu:1.*test_planner\.py"):
        planned(pinned_lookups("cpu:0", "cpu:5"), 2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"replicas": 0}, "replicas must be"),
        ({"microbatches": 1.5}, "microbatches must be"),
        ({"replicas": 100, "microbatches": 100}, "at most 4096"),
        ({"layouts": "rows"}, "maps paths to layouts"),
        ({"layouts": {"*": "columns"}}, "choose from single, mirrored, rows"),
        ({"layouts": {"tabel": "rows"}}, "'tabel' matches no variable"),
        ({"objective": "speed"}, "'latency' or 'throughput'"),
    ],
)
def test_a_bad_strategy_is_refused(arguments, cause):
    with pytest.raises(sp.PlacementError, match=cause):
        sp.plan(branches(1, 2), 2, sp.Strategy(**arguments))


@pytest.mark.parametrize("layout", ["rows", "mirrored"])
def test_a_divided_graph_is_not_planned_again(layout):
    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(replicas=2, layouts={"*": layout})}
    with sp.Trainer(lambda t, ids: t[ids].sum(), np.ones((9, 2)), sp.optim.SGD(1), **options) as trainer:
        trainer.step(np.arange(4))
        with pytest.raises(sp.GraphError, match="divided already"):
            sp.plan(trainer.plan.graph, 4)


DIGEST = """
import hashlib
from planning import network, planned, tables
plans = [planned(tables((10**6, 999, 10), 2048), 3), planned(network(), 4, memory="4MiB")]
texts = [f"{p}{p.placement}{p.estimate}{[*map(str, p.subgraphs.values())]}{p.explain([*p.layouts][0])}" for p in plans]
digest = hashlib.sha256(repr(texts).encode()).hexdigest()
"""


def test_plans_are_the_same_in_other_processes_and_under_other_hash_seeds():
    exec(DIGEST, here := {})
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path}
        printed = subprocess.check_output([sys.executable, "-c", f"{DIGEST}print(digest)"], env=environment, text=True)
        assert printed.strip() == here["digest"]


def test_messages_along_fixed_edges_are_not_dealt_out_by_one_device():
    sources, targets = np.random.default_rng(0).integers(20_000, size=(2, 200_000))

    def loss(h, ids):
        for _ in range(2):
            received = np.zeros_like(h)
            np.add.at(received, targets, h[sources])
            h = np.tanh(received)
        return h[ids].sum()

    assert planned((loss, sp.init.normal((20_000, 32)), np.arange(512)), 2).layouts["params"] != "rows"


@pytest.mark.parametrize(("count", "in_pieces"), [(3, True), (500, False)])
def test_a_split_array_is_joined_if_more_rows_are_looked_up_than_it_has(count, in_pieces):
    x, ids = np.arange(160.0).reshape(40, 4), np.arange(count) % 40
    strategy, batch = sp.Strategy(replicas=2), (x, x + 1, ids)
    with sp.Job(lambda s, b: (s, (b[0] * b[1])[b[2]]), (), devices=sp.Cluster.inline(2), strategy=strategy) as job:
        np.testing.assert_array_equal(job.step(batch), (x * (x + 1))[ids])
        assert any(node.op == "Localize" for node in job.plan.graph.nodes) == in_pieces
