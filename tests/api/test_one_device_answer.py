"""Training on any plan, against gradients written by hand in NumPy."""

import numpy as np
import pytest
import workloads

import sparcel as sp

LAYOUTS = ["single", "mirrored", "rows"]


def trainer_on(devices, layout, loss, params, optimizer, **strategy):
    cluster = sp.Cluster.inline(devices) if isinstance(devices, int) else devices
    strategy = sp.Strategy(len(cluster.devices), layouts={"*": layout}, **strategy)
    return sp.Trainer(loss, params, optimizer, devices=cluster, strategy=strategy)


def model(sizes=(16, 16, 16, 3)):
    rng = np.random.default_rng(1)
    params = {"user": rng.normal(size=(11, 4)), "item": rng.normal(size=(7, 4)), "w": rng.normal(size=4)}
    return params, [
        {"user": rng.integers(0, 11, n), "item": rng.integers(0, 7, n), "y": rng.normal(size=n)} for n in sizes
    ]


def loss(p, b):
    return np.mean(((p["user"][b["user"]] * p["item"][b["item"]]) @ p["w"] - b["y"]) ** 2)


def sgd(p, g, slots, t):
    return p - 0.1 * g, slots


def adagrad(p, g, slots, t):
    squares = slots[0] + g * g
    return p - 0.1 * g / (np.sqrt(squares + 0.1) + 1e-10), [squares, slots[1]]


def adam(p, g, slots, t):
    m, v = 0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g * g
    return p - 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8), [m, v]


def by_hand(params, batches, rule):
    p = {name: value.copy() for name, value in params.items()}
    slots, losses = {name: np.zeros((2, *value.shape)) for name, value in p.items()}, []
    for t, b in enumerate(batches, 1):
        user, item = p["user"][b["user"]], p["item"][b["item"]]
        error = (user * item) @ p["w"] - b["y"]
        losses.append(np.mean(error**2))
        slope = (2 * error / len(error))[:, None]
        grads = {"user": np.zeros_like(p["user"]), "item": np.zeros_like(p["item"]), "w": (slope * user * item).sum(0)}
        np.add.at(grads["user"], b["user"], slope * item * p["w"])
        np.add.at(grads["item"], b["item"], slope * user * p["w"])
        for name in p:
            rows = np.unique(b[name]) if name in b else slice(None)
            p[name][rows], slots[name][:, rows] = rule(p[name][rows], grads[name][rows], slots[name][:, rows], t)
    return losses, p


def trained(trainer, batches):
    with trainer:
        return list(trainer.run(batches)), {name: np.asarray(handle) for name, handle in trainer.params.items()}


def assert_same(found, wanted, tolerance):
    np.testing.assert_allclose(found[0], wanted[0], rtol=0, atol=tolerance)
    for name, value in wanted[1].items():
        np.testing.assert_allclose(found[1][name], value, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("devices", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("optimizer", "rule"), [(sp.optim.SGD, sgd), (sp.optim.Adagrad, adagrad), (sp.optim.Adam, adam)]
)
def test_any_plan_gives_the_hand_written_answer_and_the_same_bits_twice(devices, layout, optimizer, rule):
    params, batches = model()
    first, second = (trained(trainer_on(devices, layout, loss, params, optimizer(0.1)), batches) for _ in range(2))
    assert_same(first, by_hand(params, batches, rule), 1e-9)
    assert_same(second, first, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_actors_give_the_hand_written_answer(actors, layout):
    params, batches = model((600, 600, 1))
    found = trained(trainer_on(actors, layout, loss, params, sp.optim.Adagrad(0.1), microbatches=2), batches)
    assert_same(found, by_hand(params, batches, adagrad), 1e-9)


@pytest.mark.parametrize(("workload", "stated", "tolerance"), [("ratings", 11.03301, 5e-5), ("clicks", 0.556242, 1e-3)])
def test_the_workloads_reach_the_peers_losses(actors, workload, stated, tolerance):
    loss, params, batches = getattr(workloads, workload)()
    with sp.Trainer(loss, params, sp.optim.Adagrad(0.05), devices=actors) as trainer:
        assert list(trainer.run(batches[:4] + 3 * batches))[-1] == pytest.approx(stated, rel=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("devices", [1, 2, 4])
class TestReportedFaults:
    def test_repeated_ids_are_merged_before_the_optimiser(self, devices, layout):
        optimizer, table = sp.optim.Adagrad(0.1, initial=0), np.zeros((6, 1))

        def step(state, ids):
            return optimizer.update(state[0], sp.grad(lambda t: t[ids].sum())(state[0]), state[1]), None

        options = {"devices": sp.Cluster.inline(devices), "strategy": sp.Strategy(devices, layouts={"0": layout})}
        with sp.Job(step, (table, optimizer.init(table)), **options) as job:
            job.step(np.array([4, 4, 4, 1]))
            assert job.state[1]["slots"][""]["squares"][4] == 9
            assert job.state[0][4] == pytest.approx(-0.1)

    def test_ids_are_checked_and_negative_ones_merge(self, devices, layout):
        params = {"table": np.zeros(5), "bias": np.zeros(1)}
        optimizer = sp.optim.Adagrad(1, initial=0)
        with trainer_on(
            devices, layout, lambda p, ids: (p["table"][ids] + p["bias"]).sum(), params, optimizer
        ) as trainer:
            for bad in (5, -6, 2**32 + 1):
                with pytest.raises(sp.StepError, match=rf"index {bad} is out of range for 5 rows.*test_one_device"):
                    trainer.step(np.array([0, bad]))
            assert trainer.steps == 0 and not any(np.asarray(handle).any() for handle in trainer.params.values())
            trainer.step(np.array([-1, 4]))
            np.testing.assert_allclose(trainer.params["table"], [0, 0, 0, 0, -1])

    def test_a_summed_loss_is_not_averaged_over_devices(self, devices, layout):
        with trainer_on(
            devices, layout, lambda t, ids: (0.5 * t[ids]).sum(), np.zeros((8, 1)), sp.optim.SGD(1)
        ) as trainer:
            trainer.step(np.arange(4))
            assert np.asarray(trainer.params).ravel().tolist() == [-0.5] * 4 + [0] * 4

    def test_means_weigh_every_example_alike(self, devices, layout):
        def means(p, b):
            losses = p["table"][b["id"]]
            return losses[:3].mean(), (losses * b["mask"]).sum() / b["mask"].sum(), losses[b["mask"]].mean()

        with trainer_on(devices, layout, loss, {"table": np.array([1.0, 4, 9])}, sp.optim.SGD(1)) as trainer:
            assert trainer.apply(means, {"id": np.array([0, 0, 1, 2]), "mask": np.arange(4) < 3}) == (2, 2, 2)
            assert trainer.apply(lambda p, ids: p["table"][ids].mean(), np.array([0, 0, 1])) == 2


@pytest.mark.parametrize(("rows", "devices"), [(16, 6), (2, 4)])
def test_rows_need_not_divide_among_the_devices(rows, devices):
    table, ids = np.arange(2.0 * rows).reshape(rows, 2), np.arange(9) * 5 % rows
    with trainer_on(devices, "rows", lambda t, ids: t[ids].sum(), table, sp.optim.SGD(1)) as trainer:
        assert trainer.step(ids) == table[ids].sum()
        np.testing.assert_array_equal(trainer.params, table - np.bincount(ids, minlength=rows)[:, None])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_replicas_may_have_nothing_to_do(layout):
    params, batches = model((8, 8, 1))
    assert_same(
        trained(trainer_on(4, layout, loss, params, sp.optim.SGD(0.1)), batches), by_hand(params, batches, sgd), 1e-9
    )
    with trainer_on(
        3, layout, lambda t, ids: t[ids].mean() + t[ids].max(), np.array([-1.0, -3]), sp.optim.SGD(1)
    ) as trainer:
        assert trainer.step(np.array([0, 1])) == -3
        assert np.asarray(trainer.params).tolist() == [-2.5, -3.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: {"user": b["user"], "y": b["y"]}, "no key 'item'"),
        (lambda b: {**b, "item": b["item"] / 2}, "must be integers, but these are float64"),
        (lambda b: {**b, "y": b["y"].astype(str)}, "'batch/y' has the dtype <U"),
        (lambda b: {**b, "y": b["y"][:5]}, r"\(16,\) and \(5,\) do not broadcast"),
    ],
)
def test_a_bad_batch_is_explained_and_the_job_goes_on(change, message):
    params, batches = model()
    trainer = trainer_on(2, "rows", loss, params, sp.optim.Adam(0.1))
    with pytest.raises(sp.TraceError, match=message):
        list(trainer.run([batches[0], change(batches[1])]))
    assert trainer.steps == 1
    losses, expected = by_hand(params, batches, adam)
    assert_same(trained(trainer, batches[1:]), (losses[1:], expected), 1e-9)
