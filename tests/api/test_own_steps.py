"""Steps that users write themselves, and the ways in which they drive a job."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest

import sparcel as sp

IDS, ONES = np.array([4, 1, 4, -1]), np.ones(4, np.float32)


def falling(step):
    return 1 / (1 + step)


def squares(w, x):
    return np.mean((w * x) ** 2)


def subtracted(table, ids):
    return table - 0.5 * sp.grad(lambda t: (t[ids] ** 2).sum())(table), ()


def added_at(table, ids):
    table = table.copy()
    np.add.at(table, ids, np.ones((len(ids), 2), table.dtype))
    return table, ()


@pytest.mark.parametrize("layout", ["single", "mirrored", "rows"])
@pytest.mark.parametrize(("step", "dtype"), [(subtracted, float), (added_at, float), (added_at, np.int32)])
def test_a_hand_written_update_stays_sparse(step, dtype, layout):
    table = np.arange(14).reshape(7, 2).astype(dtype)
    with sp.Job(step, table, devices=sp.Cluster.inline(3), strategy=sp.Strategy(3, layouts={"*": layout})) as job:
        job.step(IDS)
        np.testing.assert_array_equal(job.state, step(table, IDS)[0])
        assert "Scatter" not in {node.op for node in job.plan.graph.nodes}


@pytest.mark.parametrize("how", ["once", "twice", "skipping", "late"])
def test_a_schedule_follows_the_optimisers_own_count(how):
    sgd = sp.optim.SGD(falling)

    def step(state, flag):
        def update(state):
            return sgd.update(state[0], np.ones(()), state[1])

        if how == "skipping":
            return sp.cond(flag, update, lambda same: same, state), ()
        return update(update(state)) if how == "twice" else update(state), ()

    state = np.zeros(()), sgd.init(np.zeros(())) | {"step": np.array(5 * (how == "late"))}
    with sp.Job(step, state) as job:
        for flag in True, False, True:
            job.step(flag)
            state, _ = step(state, flag)
        assert float(job.state[0]) == pytest.approx(state[0])


def in_turns(state, batch):
    """The batch's key says which of two optimisers moves. It gives the rate that it used."""
    (task,) = batch
    moved = sp.optim.SGD(lambda step: 0.5 ** int(step)).update(state[task][0], batch[task], state[task][1])
    return state | {task: moved}, state[task][0] - moved[0]


def test_a_schedule_follows_a_count_that_other_steps_writes_and_checkpoints_change(tmp_path):
    def rates(tasks):
        return list(job.run({task: 1.0} for task in tasks))

    with sp.Job(in_turns, dict.fromkeys("ab", (0.0, sp.optim.SGD(1).init(0.0))), devices=sp.Cluster.inline(2)) as job:
        assert rates("aabab") == [1, 1 / 2, 1, 1 / 4, 1 / 2]
        job.save(tmp_path)
        running = job.run([{"a": 1.0}] * 3)
        assert next(running) == 1 / 8
        job.state["a"][1]["step"][...] = 0
        assert list(running) == [1, 1 / 2]
        job.restore(tmp_path)
        assert rates("abba") == [1 / 8, 1 / 4, 1 / 8, 1 / 16]


def test_a_schedule_may_read_the_state_and_must_give_a_number():
    rates = []

    def rate(step):
        rates.append(float(trainer.params) / 10 if step < 3 else None)
        return rates[-1]

    with sp.Trainer(lambda w, x: w * x.sum(), 1.0, sp.optim.SGD(rate)) as trainer:
        list(trainer.run([np.ones(1)] * 3))
        with pytest.raises(sp.StepError, match="gave None for step 3"):
            trainer.step(np.ones(1))
        assert float(trainer.params) == pytest.approx(0.9**3)


def test_a_schedule_that_fails_lets_run_finish_the_steps_before():
    with sp.Trainer(squares, ONES, sp.optim.SGD(lambda step: 0.25 - 0.1 * step)) as trainer:
        with pytest.raises(sp.StepError, match="for step 3"):
            list(trainer.run([ONES] * 5))
        assert trainer.steps == 3


def test_writing_part_of_a_row_undoes_no_step_of_another_thread():
    with sp.Job(lambda state, x: (state + x, ()), np.zeros((1, 2))) as job, ThreadPoolExecutor(1) as pool:
        stepping = pool.submit(lambda: list(job.run([1.0] * 300)))
        while not stepping.done():
            job.state[0, 0] = 0
        assert job.state[0, 1] == 300


def test_equal_callables_of_two_types_have_their_own_traces():
    class Plus(NamedTuple):
        amount: int

        def __call__(self, w, x):
            return x + self.amount

    class Times(Plus):
        def __call__(self, w, x):
            return x * self.amount

    with sp.Trainer(squares, ONES, sp.optim.SGD(0.1)) as trainer, sp.Job(squares, ONES) as job:
        assert [runner.apply(kind(3), 2) for runner in (trainer, job) for kind in (Plus, Times)] == [5, 6, 5, 6]


def test_predict_names_a_result_that_only_some_batches_have():
    with sp.Trainer(squares, ONES, sp.optim.SGD(0.1)) as trainer, pytest.raises(ValueError, match=r"have \['b'\]"):
        trainer.predict(lambda w, b: b, lambda epoch: [{"a": ONES, "b": ONES}, {"a": ONES}], batch_size=None)


def test_threads_take_turns():
    with sp.Trainer(squares, ONES, sp.optim.SGD(0.01), devices=sp.Cluster.inline(2)) as trainer:
        with ThreadPoolExecutor(2) as pool:
            reading = pool.submit(lambda: [trainer.params[0] for _ in range(100)])
            list(trainer.run([ONES] * 100))
        assert sorted(reading.result(), reverse=True) == reading.result()
        np.testing.assert_allclose(trainer.params, ONES * 0.995**100, rtol=1e-5)


def test_float16_parameters_survive_adam():
    with sp.Trainer(lambda t, i: 1e-4 * t[i].sum(), np.ones((5, 2), np.float16), sp.optim.Adam(0.25)) as trainer:
        trainer.step(IDS)
        np.testing.assert_allclose(trainer.params[:, 0], [1, 0.75, 1, 1, 0.75], rtol=1e-3)


def test_two_calls_of_fit_shuffle_as_one_of_two_epochs_does():
    def losses(calls, epochs):
        with sp.Trainer(squares, np.float32(1), sp.optim.SGD(0)) as trainer:
            fits = [trainer.fit(np.arange(40.0), batch_size=4, epochs=epochs, callbacks=[lambda *_: 7]) for _ in calls]
            return [loss for history in fits for loss in history.loss]

    found = losses("ab", 1)
    assert found == losses("a", 2) and found[:10] != found[10:]


def test_each_batch_of_predict_and_each_plain_gradient_has_its_own_draws():
    with sp.Trainer(squares, ONES, sp.optim.SGD(0)) as trainer:
        assert len({*trainer.predict(lambda w, x: sp.random.normal(x.shape), np.ones(8), batch_size=2)}) == 8
    gradient = sp.grad(lambda w: sp.nn.dropout(w, 0.5).sum())
    assert not np.array_equal(gradient(np.ones(100)), gradient(np.ones(100)))


def test_an_array_may_be_as_long_as_a_ragged_one_by_chance():
    def step(table, batch):
        return table, sp.nn.bag(table, batch["bags"]).sum() / len(batch["other"])

    with sp.Job(step, np.ones(9)) as job:
        for count in 4, 5:
            assert job.step({"bags": sp.Ragged(np.arange(count), [0, 1, count]), "other": np.ones(5)}) == count / 5


@pytest.mark.parametrize("clip_norm", [None, 1.0])
def test_ragged_leaves_that_are_equally_long_by_chance_cause_no_new_trace(clip_norm):
    def loss(table, bags):
        traces.append(1)
        pooled = [sp.nn.bag(table, ids, weights=weights) for ids, weights in bags]
        return (np.stack(pooled) + np.stack([ids.lengths for ids, _ in bags])).sum()

    traces, counts = [], np.random.default_rng(0).integers(2, size=(20, 5, 2))
    with sp.Trainer(loss, np.ones(9), sp.optim.SGD(0), clip_norm=clip_norm) as trainer:
        for lengths in counts:
            bags = [[sp.Ragged(np.full(a + b, x), [0, a, a + b]) for x in (3, 2.0)] for a, b in lengths]
            assert trainer.step(bags) == 3 * lengths.sum()
    assert len(traces) == 3  # twice to see that it repeats, and once with each bag's ids and weights as a pair


@pytest.mark.parametrize(
    "model",
    [
        lambda table, a, b: sp.nn.bag(table, a, weights=b).sum(),
        lambda table, a, b: (table[a.values] * table[b.values]).sum(),
        lambda table, a, b: (np.repeat(table[a.lengths], a.lengths) * b.values).sum(),
    ],
)
def test_ragged_leaves_that_meet_share_their_lengths_whatever_came_before(model):
    good, other = sp.Ragged.from_lists([[1, 2], [3]]), sp.Ragged.from_lists([[1], [2, 3]])
    with sp.Job(lambda table, batch: (table, model(table, *batch)), np.arange(9.0)) as job:
        with suppress(sp.StepError):
            job.step([good, other])
        assert job.step([good, good]) == model(np.arange(9.0), good, good)
        assert {value.node.attrs.get("lengths") for value in job.plan.graph.inputs} - {None} == {"batch/0/lengths"}


def test_ids_and_rows_that_meet_only_in_an_update_or_a_branch_are_split_alike():
    def step(table, b):
        def product():
            return (np.repeat(table[:2], b[2].lengths) * np.repeat(table[2:], b[3].lengths)).sum()

        gradient = sp.SparseRows(b[0].values, b[1].values, table.shape)
        return optimizer.update(table, gradient, optimizer.init(table))[0], sp.cond(table[0] > 0, product, table.sum)

    optimizer, ids = sp.optim.SGD(1), sp.Ragged.from_lists([[1, 2], [3]])
    with sp.Job(step, np.ones(4)) as job:
        assert job.step([ids, sp.Ragged(np.ones(3), ids.offsets), ids, ids]) == 3
        assert job.state[:].tolist() == [1, 0, 0, 0]
        inputs = {value.name: value.node.attrs.get("lengths") for value in job.plan.graph.inputs}
    assert inputs["batch/0"] == inputs["batch/1"]
    assert "batch/3/lengths" not in inputs


def test_equally_long_features_of_a_catalogue_do_not_outvote_the_batch():
    def step(table, b):
        return table, (b["x"] * b["y"])[:, None] * sum(sp.nn.bag(table, items) for items in b["items"])

    batch = {"x": np.ones(64), "y": np.ones(64), "items": [sp.Ragged.from_lists([[1, 2], [3], [], []])] * 3}
    with sp.Job(step, np.ones(4), devices=sp.Cluster.inline(2), strategy=sp.Strategy(2)) as job:
        assert job.step(batch)[0].tolist() == [6, 3, 0, 0]
        assert (32,) in {value.shape for value in job.plan.graph.inputs}


def test_rows_repeated_by_ragged_lengths_count_as_memory_though_the_values_are_not_read():
    def step(table, lists):
        return table, np.cumsum(np.repeat(table, lists.lengths, 0), 0).sum()

    with sp.Job(step, np.ones((2, 100))) as job:
        job.step(sp.Ragged(np.ones(1000), [0, 400, 1000]))
        assert job.plan.estimate.memory["cpu:0"] > 1000 * 100 * 8


def test_what_would_silently_do_nothing_or_harm_says_so(tmp_path, caplog):
    for _ in range(2):
        with sp.Trainer(
            lambda p, x: squares(p["w"], x), {"w": ONES}, sp.optim.SGD(0.1), checkpoints=sp.Checkpoints(tmp_path)
        ) as trainer:
            assert "overwrites" not in caplog.text
            trainer.params["w"][:] = 2
            trainer.fit(ONES[None], epochs=2)
            with pytest.warns(UserWarning, match="keep their value"):
                trainer.params["w"] = ONES
    assert "overwrites state that was resumed at step 2" in caplog.text
    with pytest.raises(sp.TraceError, match="both be the variable 'state'"):
        sp.Trainer(squares, {"state": ONES}, sp.optim.SGD(0.1), state=ONES)
    with pytest.raises(sp.StepError, match="offsets"):
        sp.nn.bag(ONES, sp.Ragged.from_lists([[0], [1, 2]]), weights=sp.Ragged.from_lists([[1, 2], [3]]))
    with sp.Job(lambda s, x: (s, x[x > 1].max()), 0.0) as job, pytest.raises(sp.StepError, match="no values"):
        job.step(ONES)


def test_a_short_last_batch_keeps_the_plans_reasons():
    with sp.Trainer(lambda t, i: t[i].sum(), np.ones((9, 2)), sp.optim.SGD(1), devices=sp.Cluster.inline(2)) as trainer:
        trainer.step(IDS)
        first = trainer.plan.explain("params").splitlines()
        trainer.step(IDS[:3])
        assert {first[0], first[-1]} <= {*trainer.plan.explain("params").splitlines()}


def test_a_long_batch_may_be_indexed_before_and_after_some_arithmetic():
    def mixed(w, x, order):
        return x[order] + (x * w)[order]

    batch = np.ones((1031, 4)), np.arange(1031)[::-1]
    with sp.Job(lambda w, batch: (w, mixed(w, *batch)), ONES) as job:
        np.testing.assert_array_equal(job.step(batch), mixed(ONES, *batch))


def test_a_callable_with_no_hash_is_traced_no_more_often_than_a_function():
    @dataclass
    class Model:
        traces: int = 0

        def __call__(self, w, x):
            self.traces += 1
            return w, (w * x).sum()

    model = Model()
    with sp.Job(model, ONES) as job, sp.Trainer(squares, ONES, sp.optim.SGD(1)) as trainer:
        for _ in range(3):
            assert job.step(ONES) == job.apply(model, ONES)[1] == trainer.apply(model, ONES)[1] == 4
    assert model.traces == 3 * 2  # each is checked by a second trace


@pytest.mark.parametrize("layout", ["rows", "mirrored"])
def test_a_computed_table_can_take_a_sparse_update_with_slots(layout):
    optimizer, table = sp.optim.SGD(0.1, momentum=0.9), np.arange(24.0).reshape(6, 4)

    def step(s, ids):
        return optimizer.update(s[0][::-1], sp.grad(lambda t: (t[ids] ** 2).sum())(s[0]), s[1]), ()

    state, strategy = (table, optimizer.init(table)), sp.Strategy(2, layouts={"*": layout})
    with sp.Job(step, state, devices=sp.Cluster.inline(2), strategy=strategy) as job:
        job.step(IDS)
        np.testing.assert_allclose(job.state[0], step(state, IDS)[0][0])


def test_before_training_a_read_moves_the_variables_that_an_earlier_one_put_in_its_way():
    def pinned_to(device):
        def read(table, ids):
            with sp.device(device):
                return table[ids] * 2

        return read

    table, reads = np.arange(9.0), [pinned_to("cpu:0"), pinned_to("cpu:1")]
    single = sp.Strategy(layouts={"*": "single"})
    with sp.Job(lambda t, ids: (t + 1, ()), table, devices=sp.Cluster.inline(2), strategy=single) as job:
        for k, read in enumerate(reads * 2):
            job.state[4] = table[4] = -k
            np.testing.assert_array_equal(job.apply(read, IDS), table[IDS] * 2)


def guarded(schedule):
    """A job that descends a slope of 1, at the steps that are given True."""
    optimizer, first = sp.optim.SGD(schedule), np.zeros(1)

    def step(state, wanted):
        return sp.cond(wanted, lambda: optimizer.update(state[0], np.ones(1), state[1]), lambda: state), ()

    return sp.Job(step, (first, optimizer.init(first)))


@pytest.mark.parametrize("schedule", [lambda step: 1 - step, lambda step: 1 / (2 - step)])
def test_a_traced_schedule_must_give_a_rate_too(schedule):
    with guarded(schedule) as job:
        list(job.run([True, True, False]))
        with pytest.raises(sp.StepError, match="a schedule must give a number"):
            job.step(True)
        assert job.state[0][0] == -(schedule(0) + schedule(1))


def test_a_traced_schedule_may_index_a_table_of_rates():
    with guarded(lambda step: sp.asarray([1.0, 10.0, 100.0, 1000.0])[step]) as job:
        list(job.run([True, False, False, True]))
        assert job.state[0][0] == -11
