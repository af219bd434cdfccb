"""Fitting memory, and refusing what does not."""

import re

import numpy as np
import pytest
from allocations import allocations
from planning import network, planned, tables
from plans import fetched, on
from programs import assert_close

import sparcel as sp

GIB, MIB = 1 << 30, 1 << 20
FOUR_GIB = tables((1 << 24,), batch=8192, width=64)


def refusal(*arguments, **options):
    with pytest.raises(sp.PlacementError, match="does not fit") as error:
        planned(*arguments, **options)
    return str(error.value)


def test_a_table_and_its_slots_are_divided_among_the_devices():
    plan = planned(FOUR_GIB, 4, memory="2.5GiB")
    assert plan.layouts["tables/0"] == "rows"
    assert all(2 * GIB < size < 2.1 * GIB for size in plan.estimate.memory.values())


def test_a_refusal_gives_the_bytes_the_largest_consumers_and_what_to_change():
    message = refusal(FOUR_GIB, 2, memory="2.5GiB")
    needed, available = map(int, re.findall(r"\((\d+) bytes\)", message))
    assert 4 * GIB < needed < 4.1 * GIB and available == 2.5 * GIB
    assert "2.0 GiB  variable 'tables/0'" in message
    assert "2.0 GiB  optimiser slot 'optimizer/slots/tables/0/squares'" in message
    assert "use at least 4 devices" in message and "RowwiseAdagrad" in message


def test_following_a_refusals_advice_gives_a_plan():
    memory = re.search(r"give each device at least (.*) of memory", refusal(FOUR_GIB, 2, memory="2.5GiB"))[1]
    planned(FOUR_GIB, 2, memory=memory)
    planned(FOUR_GIB, 2, sp.optim.RowwiseAdagrad(0.1), memory="2.5GiB")


def test_a_refused_job_allocates_nothing():
    loss, params, batch = FOUR_GIB
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.1), devices=sp.Cluster.inline(2, "2.5GiB")) as trainer:
        with pytest.raises(sp.PlacementError, match="does not fit"):
            trainer.step(batch)
        assert not trainer._engine.variables.homes()


def test_a_device_that_fits_a_pinned_table_but_not_its_slots_is_refused():
    def pinned(table, ids):
        with sp.device("cpu:1"):
            return np.sum(table[ids] ** 2)

    table, ids = sp.init.normal((1 << 20, 16)), np.arange(64)
    options = {"memory": "100MiB", "layouts": {"*": "single"}}
    planned((pinned, table, ids), 2, sp.optim.SGD(0.1), **options)
    message = refusal((pinned, table, ids), 2, **options)
    assert "cpu:1 needs" in message and "slots 64.0 MiB" in message and re.search("drop the pins.*test_memory", message)
    assert planned((lambda table, ids: np.sum(table[ids] ** 2), table, ids), 2, memory="100MiB").layouts


def test_micro_batches_make_a_large_batch_fit():
    model = network(layers=6, width=64, batch=1 << 14)
    assert "microbatches" in refusal(model, 1, memory="32MiB")
    planned(model, 1, memory="32MiB", microbatches=8)


def test_an_op_that_must_run_whole_is_named_if_it_cannot_fit():
    def loss(table, ids):
        return np.sum(table[ids]) + np.sum(np.cumsum(table, axis=0))

    message = refusal((loss, sp.init.normal((1 << 20, 16)), np.arange(8)), 8, memory="100MiB")
    assert f"test_memory.py:{loss.__code__.co_firstlineno + 1}" in message


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_network_larger_than_any_device_trains_as_on_one(microbatches):
    loss, params, batch = network(layers=16, width=128)
    weights, memory = 16 * 128 * 128 * 4, 1.4 * MIB
    assert 2 * weights > memory  # with their slots

    def trained(**options):
        with sp.Trainer(loss, params, sp.optim.Adagrad(0.1), **options) as trainer:
            return [list(trainer.run([batch] * 3)), fetched(trainer.params)], trainer.plan

    found, plan = trained(devices=sp.Cluster.inline(4, memory), strategy=sp.Strategy(microbatches=microbatches))
    assert_close(found, trained()[0], 1e-5)
    assert max(plan.estimate.memory.values()) <= memory and set(plan.layouts.values()) == {"single"}


def allocated_by_a_step(trainer, batch):
    trainer.step(batch)
    with allocations() as allocated:
        trainer.step(batch)
    return allocated.peak


def test_merging_many_ids_is_estimated_and_micro_batches_bound_it():
    ids, peaks = np.random.default_rng(0).integers(1000, size=(8192, 50)), []
    for microbatches in (1, 16):
        table, strategy = sp.init.zeros((1000, 32)), sp.Strategy(microbatches=microbatches)
        with sp.Trainer(lambda t, i: np.tanh(t[i].sum(1)).mean(), table, sp.optim.SGD(1), strategy=strategy) as trainer:
            peaks.append(allocated_by_a_step(trainer, ids))
            estimate = trainer.plan.estimate.memory["cpu:0"]
        assert microbatches > 1 or 0.8 < estimate / peaks[0] < 1.3
    assert peaks[1] < 0.6 * peaks[0]


@pytest.mark.parametrize("plan", [(1, "single", 1), (1, "single", 8), (2, "rows", 1)])
def test_many_tables_with_many_ids_are_merged_a_few_at_a_time(plan):
    def loss(p, batch):
        return sum(k * table[ids].sum(1).sum() for k, (table, ids) in enumerate(zip(p, batch, strict=True)))

    ids = np.random.default_rng(0).integers(1000, size=(23, 1024, 24))
    with sp.Trainer(loss, [np.zeros((1000, 8), np.float32)] * 23, sp.optim.SGD(1), **on(plan)) as trainer:
        peak = allocated_by_a_step(trainer, list(ids))
        assert max(peak, *trainer.plan.estimate.memory.values()) < 10 * ids.nbytes  # the batch is copied a few times
        for k, table in enumerate(fetched(trainer.params)):
            np.testing.assert_array_equal(table[:, 0], -2 * k * np.bincount(ids[k].ravel()))


def test_the_estimate_of_live_values_is_near_what_a_step_allocates():
    loss, params, batch = network(layers=6, width=64, batch=4096)
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.1)) as trainer:
        peak = allocated_by_a_step(trainer, batch)
        (footprint,) = trainer.plan._forecast.footprints
    assert footprint.parts["values"] * 0.8 < peak < (footprint.parts["values"] + footprint.parts["buffers"]) * 1.2


@pytest.mark.parametrize("rounds", [24, 48])
def test_what_a_loop_keeps_for_its_gradient_is_counted(rounds):
    def loss(w, x):
        return sp.scan(lambda h, _: (np.tanh(h @ w), None), x, length=rounds)[0].sum()

    x = np.ones((1024, 64), np.float32)
    with sp.Trainer(loss, sp.init.normal((64, 64), 0.1), sp.optim.SGD(0)) as trainer:
        trainer.step(x)
        with allocations() as found:
            trainer.step(x)
        assert trainer.plan.estimate.memory["cpu:0"] == pytest.approx(found.peak, rel=0.35)


def test_a_loop_over_ragged_values_is_estimated_like_one_over_as_many_in_an_array():
    def estimate(batch, get):
        def loss(table, batch):
            ids = get(batch)
            return sp.scan(lambda h, k: (np.tanh(h + table[ids + k]), None), table[ids], np.arange(50))[0].sum()

        return planned((loss, np.ones((600, 64)), batch), 1).estimate.memory["cpu:0"]

    ids = np.arange(512)
    ragged = estimate(sp.Ragged(ids, np.arange(513)), lambda batch: batch.values)
    assert ragged == pytest.approx(estimate(ids, lambda batch: batch), rel=0.2)


def test_no_placement_hides_what_a_loop_keeps():
    def loss(w, x):
        return sp.scan(lambda h, _: (np.tanh(h @ w), None), x, length=10**6)[0].sum()

    with pytest.raises(sp.PlacementError, match="needs"):
        planned((loss, np.eye(8), np.ones((4, 8))), 2, memory="1MiB")


@pytest.mark.parametrize(
    ("start", "advance"), [(1, lambda k: k * 10), (0, lambda k: 10**8 + k), (10**9 - 9, lambda k: k + 1)]
)
def test_a_short_loop_with_a_large_limit_is_not_refused(start, advance):
    def loss(w, x):
        return sp.while_loop(lambda c: c[0] < 10**9, lambda c: (advance(c[0]), np.tanh(c[1] @ w)), (start, x))[1].sum()

    w, x = np.eye(8), np.ones((4, 8))
    with sp.Trainer(loss, w, sp.optim.SGD(0), devices=sp.Cluster.inline(2, "1MiB")) as trainer:
        assert trainer.step(x) == pytest.approx(loss(w, x))


def test_compiling_a_product_is_counted_beside_the_same_arrays():
    def estimated(function):
        graph = sp.trace(function, np.ones((1024, 1024)))
        return sp.plan(graph, sp.Cluster.inline(1)).estimate.memory["cpu:0"]

    assert estimated(lambda x: x @ x) - estimated(lambda x: x * x) == 2 << 20


COPIES = {
    "a tiled array": lambda w, x: np.tanh(np.tile(x[:, None], (1, 50, 1)).reshape(-1, 64) @ w[:, :2]),
    "a transpose": lambda w, x: np.tanh(np.tanh(x @ w).T * x[:, 0]),
}


@pytest.mark.parametrize("case", COPIES)
def test_the_copy_of_a_view_is_counted(case):
    weights = np.ones((64, 2048), np.float32)
    with sp.Trainer(lambda w, x: COPIES[case](w, x).mean(), weights, sp.optim.SGD(0.1)) as trainer:
        peak = allocated_by_a_step(trainer, np.ones((1024, 64), np.float32))
        assert 0.9 < trainer.plan.estimate.memory["cpu:0"] / peak < 1.5
