"""Rows that are multiplied by their weights as they are summed, against NumPy."""

import numpy as np
import pytest
from allocations import allocations
from plans import every_plan, fetched, on

import sparcel as sp
from sparcel.graph.memory import use_counts
from sparcel.graph.simplify import simplify
from sparcel.graph.weighting import weightings

RNG = np.random.default_rng(0)
ROWS, EXAMPLES, LENGTH, WIDTH = 300, 96, 12, 23


def weighted_in(graph):
    return weightings(graph.nodes, use_counts(graph))


def added(ids, rows, count=ROWS):
    sums = np.zeros_like(rows, shape=(count, rows.shape[-1]))
    np.add.at(sums, ids, rows)
    return sums


def make_batch():
    offsets = np.concatenate([[0], np.cumsum(RNG.integers(0, 2 * LENGTH, EXAMPLES))])
    return {
        "ids": RNG.integers(ROWS, size=(EXAMPLES, LENGTH)),
        "weights": RNG.normal(size=(EXAMPLES, LENGTH)),
        "bag": sp.Ragged(RNG.integers(ROWS, size=offsets[-1]), offsets),
        "counts": sp.Ragged(RNG.normal(size=offsets[-1]), offsets),
    }


POOLED = {
    "a weighted sum": lambda p, b: (p[0][b["ids"]] * b["weights"][..., None]).sum(1),
    "weights that come first": lambda p, b: (b["weights"][..., None] * p[0][b["ids"]]).mean(1),
    "a product": lambda p, b: np.einsum("bk,bkd->bd", b["weights"], p[0][b["ids"]]),
    "a ragged bag": lambda p, b: sp.nn.bag(p[0], b["bag"], weights=b["counts"]),
    "scores of each other's rows": lambda p, b: np.einsum("bd,bkd->bk", p[1][b["ids"][:, 0]], p[0][b["ids"]]),
    "scores in one table": lambda p, b: (p[0][b["ids"][:, :1]] * p[0][b["ids"]]).sum(-1),
    "padding": lambda p, b: (sp.nn.lookup(p[0], b["ids"] % 9, padding=0) * b["weights"][..., None]).sum(1),
    "one row for all": lambda p, b: (p[0][b["ids"]] * p[1][0]).sum(-1),
    "a computed table": lambda p, b: np.einsum("bk,bkd->bd", b["weights"], np.tanh(p[0] + p[1])[b["ids"]]),
}


@every_plan
@pytest.mark.parametrize("name", POOLED)
def test_training_follows_finite_differences(name, plan):
    def loss(p, b):
        return np.mean(np.sin(POOLED[name](p, b)))

    (tables, way), batch = RNG.normal(size=(2, 2, ROWS, WIDTH)) / 3, make_batch()
    with sp.Trainer(loss, list(tables), sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(batch) == pytest.approx(loss(tables, batch))
        gradients = tables - fetched(trainer.params)
        assert plan[0] > 1 or weighted_in(trainer.plan.graph)
    slope = (loss(tables + 1e-6 * way, batch) - loss(tables - 1e-6 * way, batch)) / 2e-6
    assert (gradients * way).sum() == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("targets", [ROWS, 3], ids=["spread", "hot"])
def test_the_sums_have_the_bits_of_products_that_are_written_out(targets, dtype):
    def step(s, _):
        return s, (added(ids, s["x"][sources] * s["weights"]), added(ids, s["products"]))

    ids, sources = RNG.integers(targets, size=2000), RNG.integers(ROWS, size=2000)
    x, weights = RNG.normal(size=(ROWS, WIDTH)).astype(dtype), RNG.normal(size=(2000, 1)).astype(dtype)
    with sp.Job(step, {"x": x, "weights": weights, "products": x[sources] * weights}) as job:
        found, plain = job.step(())
        assert weighted_in(job.plan.graph)
    np.testing.assert_allclose(found, added(ids, x[sources].astype(float) * weights), atol=1e-4)
    assert found.tobytes() == plain.tobytes()


def test_rows_are_not_overwritten_before_they_are_summed():
    def convolved(x, weights):
        hidden = np.sin(x)
        messages = hidden * weights
        other = hidden + 1
        return added(np.argsort(other[:, 0]) % 7, messages)

    x, weights = RNG.normal(size=(ROWS, WIDTH)), RNG.normal(size=(ROWS, 1))
    with sp.Job(lambda s, _: (s, convolved(*s)), (x, weights)) as job:
        np.testing.assert_allclose(job.step(()), convolved(x, weights))
        assert weighted_in(job.plan.graph)


def test_weights_are_not_overwritten_before_they_are_read():
    def model(table, ids, scores):
        weights = scores / 2
        messages, penalty = table[ids] * weights, np.square(weights).mean()
        return added(ids[::-1], messages) + penalty

    table, batch = RNG.normal(size=(ROWS, WIDTH)), (RNG.integers(ROWS, size=3000), RNG.normal(size=(3000, 1)))
    with sp.Job(lambda table, batch: (table, model(table, *batch)), table) as job:
        np.testing.assert_allclose(job.step(batch), model(table, *batch), atol=1e-12)
        assert weighted_in(job.plan.graph)


def test_sizes_that_depend_on_data_are_stretched_or_refused_as_in_numpy():
    def step(table, b):
        return table, sp.nn.bag(table, b[0], weights=b[1].values)

    def batch(ids, weights):
        return sp.Ragged(RNG.integers(ROWS, size=ids), [0, ids]), sp.Ragged(RNG.normal(size=weights), [0, weights])

    table = RNG.normal(size=(ROWS, WIDTH))
    with sp.Job(step, table) as job:
        for ids, weights in (batch(500, 500), batch(500, 1), batch(1, 1), batch(0, 0)):
            expected = (table[ids.values] * weights.values[:, None]).sum(0)
            np.testing.assert_allclose(job.step((ids, weights))[0], expected)
        assert weighted_in(job.plan.graph)
        with pytest.raises(sp.StepError, match=r"500.*499"):
            job.step(batch(500, 499))


def test_messages_are_never_written_out():
    ids, x = RNG.integers(ROWS, size=(2, 20_000)), RNG.normal(size=(ROWS, 256))
    weights = RNG.normal(size=(20_000, 1))
    with sp.Job(lambda s, _: (s, added(ids[0], s[0][ids[1]] * s[1])), (x, weights)) as job:
        job.step(())
        with allocations() as memory:
            job.step(())
        assert max(memory.peak, *job.plan.estimate.memory.values()) < x[ids[1]].nbytes / 4


def test_a_weighted_bags_gradient_is_not_written_out_on_one_device():
    ids = sp.Ragged(RNG.integers(ROWS, size=40_000), np.arange(0, 40_001, 400))
    batch, table = (ids, RNG.normal(size=40_000)), np.zeros((ROWS, 64))
    with sp.Trainer(lambda p, b: sp.nn.bag(p, b[0], weights=b[1]).sum(), table, sp.optim.SGD(1)) as trainer:
        trainer.step(batch)
        with allocations() as found:
            trainer.step(batch)
        np.testing.assert_allclose(trainer.params[:][:, 0], -2 * np.bincount(ids.values, batch[1], ROWS))
    assert found.peak < 40_000 * table[0].nbytes / 2


def test_a_few_weighted_rows_do_not_make_a_merge_write_many_plain_ones():
    def loss(table, b):
        return np.sin((table[b[0][:, :4]] * b[1]).sum(1) + table[b[0]].sum(1)).mean()

    table, ids = np.zeros((100_000, 128)), RNG.integers(100_000, size=(100, 200))
    with sp.Trainer(loss, table, sp.optim.SGD(1)) as trainer:
        trainer.step(batch := (ids, RNG.normal(size=(100, 4, 1))))
        with allocations() as memory:
            trainer.step(batch)
    assert memory.peak < table[ids].nbytes / 2


@pytest.mark.parametrize(("shape", "is_needed"), [((4, 5), False), ((5,), False), ((4, 1), True), ((), True)])
def test_a_factor_is_only_stretched_if_the_other_does_not_give_the_shape(shape, is_needed):
    def product(x, y):
        return np.broadcast_to(x, (4, 5)) * y

    x, y = RNG.normal(size=(4, 1)), RNG.normal(size=shape)
    graph = simplify(sp.trace(product, x, y))
    assert any(node.op == "Broadcast" for node in graph.nodes) == is_needed
    with sp.Job(lambda s, _: (s, product(*s)), (x, y)) as job:
        np.testing.assert_array_equal(job.step(()), product(x, y), strict=True)
