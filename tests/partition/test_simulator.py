"""Estimated times and bytes, against arithmetic and against what devices really send."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from planning import network, planned, tables

import sparcel as sp
from sparcel.partition import insight
from sparcel.partition.costs import moving
from sparcel.partition.devices import Hardware, Host, Link, uniform
from sparcel.partition.planner import make_plan
from sparcel.runtime import worker

SIZE = 1024
MATRIX_BYTES = 4 * SIZE**2
PRODUCT_SECONDS = 2 * SIZE**3 / Host().flops + 5 * moving(3 * MATRIX_BYTES, Host())


def routes(*ways):
    """For each way, a matrix of its own is squared on each of these devices in turn."""

    def run(matrices):
        for x, way in zip(matrices, ways, strict=True):
            for device in way:
                with sp.device(f"cpu:{device}"):
                    x = x @ x
            with sp.device(f"cpu:{way[-1]}"):
                yield x.ravel()[0]  # a slice of the product itself would shrink it

    return sp.trace(lambda matrices: list(run(matrices)), [sp.init.normal((SIZE, SIZE)) for _ in ways])


def seconds(graph, names, objective="latency", **rates):
    devices = tuple(replace(device, host=host) for device, host in zip(uniform(len(names)).devices, names, strict=True))
    return make_plan(graph, Hardware(devices, **rates), sp.Strategy(objective=objective)).estimate.step_seconds


def about(expected):
    return pytest.approx(expected, rel=0.04)


def test_devices_work_side_by_side_and_wait_for_each_other():
    assert seconds(routes([0], [1]), "aa") == about(PRODUCT_SECONDS)
    assert seconds(routes([0, 1]), "aa") == about(2 * PRODUCT_SECONDS)
    assert seconds(routes([0, 1]), "aa", "throughput") == about(PRODUCT_SECONDS)


def test_devices_that_share_a_core_take_turns():
    assert seconds(routes([0], [1]), "aa", hosts={"a": Host(cores=1)}) == about(2 * PRODUCT_SECONDS)


def test_busy_cores_slow_each_other_by_their_share_of_the_host_but_not_in_products():
    def sums(matrices):
        for k, x in enumerate(matrices):
            with sp.device(f"cpu:{k}"):
                yield np.cumsum(x)[-1]

    graph = sp.trace(lambda matrices: list(sums(matrices)), [sp.init.normal((4 * SIZE, SIZE))] * 2)
    apart, roomy, full = (seconds(graph, "aa", hosts={"a": Host(cores=cores)}) for cores in (None, 64, 2))
    assert roomy == about(apart) and full == about(1.25 * apart)
    assert seconds(routes([0], [1]), "aa", hosts={"a": Host(cores=2)}) == about(PRODUCT_SECONDS)


def test_devices_that_share_a_network_card_take_turns():
    graph, link = routes([0, 1], [2, 3]), Link(0, MATRIX_BYTES, 0)
    assert seconds(graph, "abcd", between_hosts=link) == about(1 + 2 * PRODUCT_SECONDS)
    assert seconds(graph, "abad", between_hosts=link) == about(2 + 2 * PRODUCT_SECONDS)


def test_each_end_of_a_message_between_hosts_pays_for_the_cipher_at_its_own_rate():
    graph, free = routes([0, 1]), Link(0, 1e20, 0)
    hosts = {"a": Host(math_seconds=1e-7), "b": Host(math_seconds=3e-7)}
    cipher = 1.5 * MATRIX_BYTES * (1e-7 + 3e-7)
    assert seconds(graph, "ab", between_hosts=free, hosts=hosts) == about(cipher + 2 * PRODUCT_SECONDS)
    assert seconds(graph, "aa", between_hosts=free, hosts=hosts) == about(2 * PRODUCT_SECONDS)


@pytest.mark.parametrize("cores", [None, 1])
def test_the_driver_encrypts_a_batch_as_fast_with_no_core_of_its_own(cores):
    def apart(near, far):
        with sp.device("cpu:0"):
            yield (near @ near).ravel()[0]
        with sp.device("cpu:1"):
            yield far.ravel()[0]

    graph = sp.trace(lambda *xs: list(apart(*xs)), sp.init.normal((SIZE, SIZE)), np.ones((SIZE, SIZE), np.float32))
    hosts = {"a": Host(cores=cores, math_seconds=1e-6)}
    assert seconds(graph, "ab", hosts=hosts) == about(1.5 * MATRIX_BYTES * 1e-6)


def test_looked_up_rows_cost_a_copy_only_if_they_are_needed_as_an_array():
    def estimate(columns):
        def total(table, ids):
            return np.stack([table[ids], table[ids + 1]], 1)[:, 0, columns].sum(-1)

        return seconds(sp.trace(total, sp.init.normal((100, SIZE)), np.zeros(SIZE, int)), "a")

    copy = moving(4 * MATRIX_BYTES, Host())
    assert estimate(np.s_[:256:2]) - estimate(np.s_[:128]) == pytest.approx(copy, rel=0.2)  # the sums differ too


def test_a_lookup_costs_by_the_batch_and_not_by_the_table():
    small, large, longer = (
        planned(tables((rows,), batch), 1).estimate.step_seconds
        for rows, batch in ((10**6, 4096), (10**9, 4096), (10**6, 40960))
    )
    assert large == about(small) and longer > 5 * small


def looking_up_in_a_loop():
    def loss(p, ids):
        return sp.scan(lambda h, k: (np.tanh(h + p["tables"][0][k]), None), np.zeros((len(ids), 16)), ids.T)[0].sum()

    ids = np.random.default_rng(0).integers(0, 200_000, (300, 20))
    return loss, {"tables": [sp.init.normal((200_000, 16))]}, ids


@pytest.mark.parametrize("model", [tables((20_000, 300), batch=3000), looking_up_in_a_loop()], ids=["plain", "loop"])
@pytest.mark.parametrize("layout", ["single", "mirrored", "rows"])
def test_the_estimate_of_bytes_is_what_the_devices_send(layout, model, monkeypatch):
    sent, send = [], worker.Worker.send

    def counting(self, peer, key, arrays):
        sent.extend(np.asarray(array).nbytes for array in arrays)
        send(self, peer, key, arrays)

    monkeypatch.setattr(worker.Worker, "send", counting)
    loss, params, batch = model
    options = {"devices": sp.Cluster.inline(3), "strategy": sp.Strategy(3, layouts={"tables/*": layout})}
    with sp.Trainer(loss, params, sp.optim.SGD(0.1), **options) as trainer:
        trainer.step(batch)
        assert trainer.plan.estimate.bytes_sent == about(sum(sent))


def most_sent(plan):
    traffic = insight.traffic(plan)
    return max(sum(size for (source, _), size in traffic.items() if source == name) for name in plan.subgraphs)


@pytest.mark.parametrize("devices", [2, 5, 32])
def test_what_a_device_sends_does_not_grow_with_the_devices(devices):
    examples, width = 256, 64
    lookups = lambda p, ids: np.sum(p[ids] ** 2), sp.init.normal((10**8, width)), np.arange(examples * devices)
    by_rows = planned(lookups, devices, replicas=devices, layouts={"*": "rows"})
    assert examples * 4 * width <= most_sent(by_rows) <= 2 * examples * (8 + 4 * width)
    mirrored = planned(network(1, 128, devices), devices, replicas=devices, layouts={"*": "mirrored"})
    assert 4 * 128 * 129 <= most_sent(mirrored) <= 2 * 4 * 128 * 129


def test_with_the_throughput_objective_the_first_stage_runs_several_batches_ahead(monkeypatch):
    ahead, compile_, started = threading.Event(), worker.COMPILERS["cpu"], []

    def held_back(graph, peers):
        program, is_last = compile_(graph, peers), bool(graph.outputs)
        run = program.run

        def gated(*arguments, **options):
            if is_last:
                assert ahead.wait(60)
            elif started.append(None) or len(started) == 5:
                ahead.set()
            return run(*arguments, **options)

        program.run = gated
        return program

    def step(weights, x):
        for w in weights:
            x = np.tanh(x @ w)
        return weights, x

    monkeypatch.setitem(worker.COMPILERS, "cpu", held_back)
    rng = np.random.default_rng(0)
    weights, batches = list(rng.normal(size=(4, 256, 256)) / 16), rng.normal(size=(12, 64, 256))
    strategy = sp.Strategy(replicas=1, objective="throughput")
    with sp.Job(step, weights, devices=sp.Cluster.inline(2), strategy=strategy) as job:
        np.testing.assert_allclose(list(job.run(batches)), step(weights, batches)[1], atol=1e-12)
        homes = [job.plan.placement[path] for path in "0123"]
    assert homes[0] == homes[1] != homes[2] == homes[3]
