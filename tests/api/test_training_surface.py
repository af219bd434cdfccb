"""State, validation, callbacks, prediction and handles, on each kind of plan."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import every_plan, on

import sparcel as sp

rng = np.random.default_rng(0)
TABLE = rng.normal(size=(7, 2))
DATA = {"id": rng.integers(0, 7, 11), "y": rng.normal(size=11)}


def score(p, b):
    return sp.nn.dropout(p["table"][b["id"]], 0.5).sum(1)


def loss(p, b):
    return np.mean((score(p, b) - b["y"]) ** 2)


@every_plan
def test_running_statistics_follow_the_whole_batch_and_serve_outside_training(plan):
    def normalised(p, state, b):
        x = p["table"][b["id"]]
        mean = x.mean(0) if sp.is_training() else state["mean"]
        return x - mean, {"mean": 0.5 * state["mean"] + 0.5 * mean, "seen": state["seen"] + len(x)}

    def loss(p, state, b):
        x, state = normalised(p, state, b)
        return np.mean(x**2), state

    state, rows = {"mean": np.zeros(2), "seen": 0}, TABLE[DATA["id"]]
    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0), state=state, **on(plan, "table")) as trainer:
        history = trainer.fit(DATA, batch_size=8, shuffle=False, validation=DATA)
        mean = 0.25 * rows[:8].mean(0) + 0.5 * rows[8:].mean(0)
        assert_allclose(history.loss, [rows[:8].var(0).mean(), rows[8:].var(0).mean()])
        assert_allclose(history.validation, [np.mean((rows - mean) ** 2)])
        assert_allclose(trainer.predict(normalised, DATA, batch_size=8)[0], rows - mean)
        assert_allclose(trainer.state["mean"], mean)
        assert (int(trainer.state["seen"]), trainer.steps) == (11, 2)


@every_plan
def test_callbacks_see_each_epochs_validation_and_can_stop(plan):
    wanted = []

    def watch(trainer, history):
        wanted.append(np.mean((np.asarray(trainer.params["table"])[DATA["id"]].sum(1) - DATA["y"]) ** 2))
        assert_allclose(history.validation, wanted)

    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0.1), **on(plan)) as trainer:
        callbacks = [lambda trainer, history: len(history.validation) == 2, watch]
        history = trainer.fit(DATA, batch_size=6, epochs=5, validation=DATA, callbacks=callbacks)
        assert (len(history.loss), len(wanted), trainer.steps) == (4, 2, 4)


@every_plan
def test_rows_written_through_a_handle_reach_every_replica(plan, tmp_path):
    table = TABLE.copy()
    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0), **on(plan)) as trainer:
        trainer.step(DATA)
        handle = trainer.params["table"]
        for target in (handle, table):
            target[[5, -7]] = [[1, 2], [3, 4]]
            target[1:3, 0] = 9
        for key in [3, -1, [6, 0, 6], np.array([[1], [2]]), np.s_[::-2], np.s_[2, 1], table[:, 0] > 0, []]:
            assert_array_equal(handle[key], table[key], strict=True)
        assert_allclose(trainer.predict(score, DATA, batch_size=11), table[DATA["id"]].sum(1))
        handle.save(tmp_path / "table.npy")
        assert_array_equal(np.load(tmp_path / "table.npy"), table)
        with pytest.raises(sp.StepError, match="7 is out of range"):
            handle[[0, 7]] = 0
        assert_array_equal(handle, table)


def test_a_deep_copy_keeps_the_values_of_its_time():
    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(1)) as trainer:
        best = copy.deepcopy(trainer.params)
        trainer.step(DATA)
        assert_array_equal(best["table"], TABLE, strict=True)
        with pytest.warns(UserWarning, match="the devices keep their value"):
            trainer.params.update(best)


def test_a_number_that_does_not_fit_is_not_written():
    with sp.Job(None, np.zeros(3, np.uint8)) as job:
        with pytest.raises(sp.StepError, match="300"):
            job.state[:2] = [1, 300]
        job.state[2:] = [[7]]
        job.state[0] = np.int64(300)
        assert_array_equal(job.state, [44, 0, 7])


def test_a_table_is_saved_at_one_step_while_another_thread_trains(tmp_path, monkeypatch):
    with sp.Job(lambda table, _: (table + 1, ()), np.zeros((4, 2))) as job, ThreadPoolExecutor(1) as other:

        def blocks(*_):
            yield slice(0, 2)
            wait([other.submit(job.step, 0)], timeout=0.3)
            yield slice(2, 4)

        job.step(0)
        monkeypatch.setattr(type(job.state._variable), "blocks", lambda _, *n: [slice(0, *n)] if n else blocks())
        job.state.save(tmp_path / "table.npy")
    assert_array_equal(np.load(tmp_path / "table.npy"), np.ones((4, 2)))


def test_predict_names_the_result_that_does_not_have_its_examples_first():
    with (
        sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0)) as trainer,
        pytest.raises(ValueError, match=r"turned has the shape \(2, 8\) in one batch and \(2, 3\) in another"),
    ):
        trainer.predict(lambda p, b: {"y": b["y"], "turned": p["table"][b["id"]].T}, DATA, batch_size=8)


def test_a_lookup_through_a_handle_fetches_only_its_rows(monkeypatch):
    with sp.Trainer(loss, {"table": TABLE}, sp.optim.SGD(0), devices=sp.Cluster.inline(2)) as trainer:
        handle = trainer.params["table"]
        monkeypatch.setattr(type(handle), "__array__", lambda *_, **__: pytest.fail("the whole table was fetched"))
        assert_array_equal(sp.nn.lookup(handle, [[5, 0], [-1, 5]], padding=0), [[TABLE[5], [0, 0]], TABLE[[-1, 5]]])
        bags = sp.Ragged(np.array([3, 1, 3]), np.array([0, 2, 2, 3]))
        assert_allclose(sp.nn.bag(handle, bags), [TABLE[3] + TABLE[1], [0, 0], TABLE[3]])
