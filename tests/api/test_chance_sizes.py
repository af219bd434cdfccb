"""Sizes that depend on data and happen to equal a fixed one, against finite differences."""

from functools import partial

import numpy as np
import pytest
from plans import every_plan, on, ops_in

import sparcel as sp

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(6, 2))
POINTS = np.array([[-1, 2], [0.5, 1], [2, 3], [1, 0]])  # of the first column, three are above 0 and one is above 1


def bags(*lengths):
    return sp.Ragged.from_lists([RNG.integers(len(TABLE), size=n) for n in lengths])


def in_a_branch(one, several):
    return sp.cond(one.sum() < 99, lambda: np.sin(one * several).sum() + one.sum(), one.sum)


def with_slice(x, part, new):
    x = x.copy()
    x[part] = new
    return x


def flattened(table, ids, shape):
    return np.broadcast_to(table[ids].reshape(*shape, -1), (3, *shape, 2)).sum()


def added(target, x):
    target += x
    return target


CASES = {
    "one row and one column that both broadcast": (
        lambda t, b: np.sin(t[:2][b > 0][:, b > 0] * np.arange(9.0).reshape(3, 3)).sum(),
        np.array([0, 1]),
    ),
    "as many weighted values as examples": (
        lambda t, b: np.sin(sp.nn.bag(t, b["ids"], weights=b["w"])).sum(),
        {"ids": bags(3, 1, 0, 0), "w": RNG.random(4)},
    ),
    "those values, not pooled": (
        lambda t, b: np.sin(t[b["ids"].values] * b["w"][:, None]).sum(),
        {"ids": bags(2, 0), "w": RNG.random(2)},
    ),
    "as many values as classes": (
        lambda t, b: (np.sin(sp.nn.bag(t, b["ids"]) @ t.T) * b["classes"] * b["y"][:, None]).sum(),
        {"ids": bags(3, 1, 0, 2), "classes": RNG.random(6), "y": RNG.random(4)},
    ),
    "one value, and a leaf that broadcasts": (
        lambda t, b: np.sin(sp.nn.bag(t, b["ids"]) + (shared := t[b["country"]])).sum() + shared.sum(),
        {"ids": bags(0, 1, 0, 0), "country": np.array([5]), "y": RNG.random(4)},
    ),
    "one value, and its weight": (
        lambda t, b: np.sin(sp.nn.bag(t, b["ids"], weights=b["w"] * t[0, 0])).sum(),
        {"ids": bags(0, 0, 0, 1), "w": RNG.random(1), "y": RNG.random(4)},
    ),
    "one value, and its weight in a product": (
        lambda t, b: np.sin(b["w"] @ t[b["ids"].values]).sum(),
        {"ids": bags(0, 1, 0, 0), "w": RNG.random(1), "y": RNG.random(4)},
    ),
    "as many values as examples, masked by their weights": (
        lambda t, b: np.sin(t[b["ids"].values[b["w"] > 0]]).sum(),
        {"ids": bags(2, 1, 0, 1), "w": np.array([1.0, -1, 2, 3])},
    ),
    "inner and outer bags of equal lengths": (
        lambda t, b: np.sin(np.repeat(np.repeat(t[b[0]], b[1].lengths, 0), b[2].lengths, 0) * t[b[2].values]).sum(),
        (np.arange(4), bags(2, 1, 1, 0), bags(2, 1, 1, 0)),
    ),
    "values repeated by their own lengths": (
        lambda t, b: np.sin(t[np.repeat(b.values, b.lengths)]).sum(),
        sp.Ragged([1, 4], [0, 2, 2]),
    ),
    "one count for all rows": (
        lambda t, b: np.sin(np.repeat(t[b["ids"].values], b["count"], 0)).sum(),
        {"ids": bags(2, 0, 3), "count": np.array([2]), "y": RNG.random(3)},
    ),
    "a reshape with fewer examples than devices": (
        lambda t, b: np.sin((b["x"][:, None] * t[np.unique(b["ids"].values)]).reshape(2, -1).sum(1)).sum(),
        {"x": RNG.random((2, 2)), "ids": bags(3, 3)},
    ),
    "the first row that a mask keeps": (
        lambda t, x: np.sin(x + (first := x[x[:, 0] > 0][:1] * t[0])).sum() + first.sum(),
        POINTS,
    ),
    "the first column that a mask keeps": (
        lambda t, x: np.sin(x.T + (first := (x[x[:, 0] > 0][:1] * t[0]).T)).sum() + first.sum(),
        POINTS,
    ),
    "the first of the rows that a mask keeps, against them all": (
        lambda t, x: np.sin(x[x[:, 0] > 0] + (first := x[x[:, 0] > 0][:1] * t[0])).sum() + first.sum(),
        POINTS,
    ),
    "two masks, of which one keeps a single column": (
        lambda t, x: np.sin((one := (x * t[0])[x[:, 0] > 1].T) * (x * t[1])[x[:, 0] > 0].T).sum() + one.sum(),
        POINTS,
    ),
    "one distinct id, against all the values": (
        lambda t, b: np.sin((one := t[np.unique(b.values)]) * t[b.values - 1]).sum() + one.sum(),
        sp.Ragged([3, 3, 3], [0, 2, 2, 3, 3]),
    ),
    "a single row against several, in a branch": (
        lambda t, x: in_a_branch((x * t[0])[x[:, 0] > 1], (x * t[1])[x[:, 0] > 0]),
        POINTS,
    ),
    "some of the pairs of the rows that two masks keep": (
        lambda t, x: np.sin((s := (x * t[0])[x[:, 0] > 0] @ (x * t[1])[x[:, 1] > 1].T)[s > s.mean()]).sum(),
        POINTS,
    ),
    "a single row against none": (
        lambda t, x: ((one := (x * t[0])[x[:, 0] > 1]) * x[x[:, 0] > 9]).sum() + np.sin(one).sum(),
        POINTS,
    ),
}
ONE_AGAINST_SEVERAL = {
    "broadcast_arrays": lambda one, several: np.broadcast_arrays(one, several)[0],
    "broadcast_to": lambda one, several: np.broadcast_to(one, several.shape),
    "solve": lambda one, several: np.linalg.solve(several[:, None] ** 2 + 9 * np.eye(2), one[..., None]),
    "a fixed slice": lambda one, several: with_slice(np.stack([several.sum(0)] * 2), slice(1), one),
    "fixed rows": lambda one, several: with_slice(several, slice(1, None), np.stack([one.sum(0), one.sum(0) ** 2])),
    "a fixed mask": lambda one, several: several[np.array([True, False, True])] * one,
    "a mask of fixed rows": lambda one, several: np.stack([one.sum(0), one[0] ** 2, several[0]])[several[:, 0] > 0.3],
    "a sum into a fixed row": lambda one, several: added(several.sum(0, keepdims=True), one),
    "a sum in place": lambda one, several: added(several, one),
    "rows and columns by id": lambda one, several: several[np.array([2, 0, -1]), np.array([1, 0, 0])] * one[0, 1],
    "each pair of pairs": lambda one, several: (s := several @ several.T)[:, :, None] - s[:, None] * one[0, 0],
    "pairs by id": lambda one, several: (several @ (several * one).T)[np.array([0, 2]), np.array([1, -1])],
    "a fixed shape": lambda one, several: several.reshape(2, 3) * one.reshape(2, 1),
    "two axes": lambda one, several: several @ several.T - one @ one.T,
    "out": lambda one, several: np.cos(one, out=several),
    "repeat": lambda one, several: np.repeat(several, np.ones_like(one[:, 0], int) * 2, 0),
    "take_along_axis": lambda one, several: np.take_along_axis(one, np.argsort(several, 1), 1),
}
CASES |= {
    f"one row against several, in {name}": (
        lambda t, x, meet=meet: np.sin(meet((x * t[0])[x[:, 0] > 1], (x * t[1])[x[:, 0] > 0])).sum(),
        POINTS,
    )
    for name, meet in ONE_AGAINST_SEVERAL.items()
}
SURELY_EQUAL = {
    "a bag and its weights": lambda t, b: sp.nn.bag(t, b["ids"], weights=b["w"].values * t[0, 0]),
    "values and their examples": lambda t, b: t[b["ids"].values] * np.repeat(t[b["y"]], b["ids"].lengths, 0),
    "a branch": lambda t, b: sp.cond(b["y"][1] > 0, lambda: sp.nn.bag(t, b["ids"], weights=b["w"]), lambda: t[:4]),
    "dropout": lambda t, b: sp.nn.dropout(t[b["ids"].values], 0.5),
    "a traced size in a branch": lambda t, b: sp.cond(
        b["y"][1] > 0, partial(flattened, t, n := b["ids"].values, n.shape), t.sum
    ),
    "sorted values": lambda t, b: np.sort(t[b["ids"].values, 0]) * b["w"].values,
    "one mask, written twice": lambda t, b: t[b["y"]][b["y"] > 0] * np.tanh(t[b["y"] - 1][b["y"] > 0] @ t[:2]),
}


@every_plan
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_gradient_are_numpys(case, plan):
    loss, batch = CASES[case]
    nudges = np.eye(TABLE.size).reshape(-1, *TABLE.shape) * 1e-6
    gradient = [(loss(TABLE + nudge, batch) - loss(TABLE - nudge, batch)) / 2e-6 for nudge in nudges]
    with sp.Trainer(loss, TABLE, sp.optim.SGD(1), **on(plan)) as trainer:
        assert trainer.step(batch) == pytest.approx(loss(TABLE, batch))
        np.testing.assert_allclose((TABLE - np.asarray(trainer.params)).ravel(), gradient, atol=1e-7)


def test_validation_weighs_a_batch_by_its_examples_and_not_by_its_weights():
    def loss(table, batch):
        return sp.nn.bag(table, batch["ids"], weights=batch["w"]).mean()

    batches = [{"ids": bags(9, 1), "w": np.ones(10)}, {"ids": bags(1, 2), "w": np.zeros(3)}]
    with sp.Trainer(loss, np.ones_like(TABLE), sp.optim.SGD(0)) as trainer:
        assert trainer.fit(lambda _: batches, validation=lambda _: batches).validation == [2.5]


@pytest.mark.parametrize("case", SURELY_EQUAL)
def test_sizes_that_must_be_equal_cost_the_gradient_nothing(case):
    ids = bags(3, 1, 0, 2)
    batch = {"ids": ids, "w": sp.Ragged(RNG.random(6), ids.offsets), "y": np.arange(4)}
    with sp.Trainer(lambda t, b: np.sin(SURELY_EQUAL[case](t, b)).sum(), TABLE, sp.optim.SGD(1)) as trainer:
        trainer.step(batch)
        assert "Minimum" not in ops_in(trainer.plan)
        assert not any("traced size" in node.attrs.get("message", "") for node in trainer.plan.graph.nodes)


MISFITS = {
    "a mask": (lambda some, others: some[others > 0], "mask does not fit"),
    "a mask beside ids": (lambda some, others: some[:, None][others > 0, np.zeros(1, int)], "mask does not fit"),
    "a fixed mask": (lambda some, others: some[np.array([False, True])], "mask does not fit"),
    "a mask of a fixed array": (lambda some, others: sp.asarray([5.0, 6.0])[others > 3], "mask does not fit"),
    "weights": (lambda some, others: np.average(some, weights=others), "weights"),
    "a sum in place": (lambda some, others: added(others, some), "cannot be stored"),
    "a sum into a fixed row": (lambda some, others: added(others.sum(keepdims=True), some[1:]), "cannot be stored"),
}


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("case", MISFITS)
def test_a_size_that_turns_out_to_be_one_broadcasts_only_where_numpy_lets_it(case, devices):
    meet, message = MISFITS[case]

    def step(state, x):
        return state, meet(x[x > 0], x[x > 2])

    fitting, other = np.array([0, 3.0, 4, 0]), np.array([1, 2.0, 3, 0])
    with pytest.raises((ValueError, IndexError, TypeError, sp.SparcelError)):
        step((), other)
    with sp.Job(step, (), devices=sp.Cluster.inline(devices)) as job:
        np.testing.assert_allclose(job.step(fitting), step((), fitting)[1])
        with pytest.raises(sp.StepError, match=message):
            job.step(other)


def test_a_size_beside_a_traced_one_is_not_guessed_wrongly():
    def halves(state, x):
        kept = x[x > 0]
        return state, kept.reshape(kept.shape[0] // 2, -1)

    with sp.Job(halves, (), devices=sp.Cluster.inline(1)) as job, pytest.raises(sp.StepError, match="traced size"):
        job.step(np.arange(5))
