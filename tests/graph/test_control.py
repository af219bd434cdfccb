from functools import partial

import numpy as np
import pytest
from allocations import allocations
from control_programs import check_control, check_control_passes, draw_control_program
from numpy.testing import assert_allclose
from plans import every_plan, fetched, on
from programs import assert_close, assert_gradient

import sparcel as sp
from sparcel.graph import evaluate
from sparcel.runtime.worker import Worker


@pytest.fixture(params=["threads", "actors"])
def devices(request):
    return sp.Cluster.inline(3) if request.param == "threads" else request.getfixturevalue("actors")


def pinned(name, fn):
    def run(*args):
        with sp.device(name):
            return fn(*args)

    return run


def last(cluster):
    return cluster.devices[-1].name


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_equals_pythons_own_control_flow(seed):
    check_control_passes(draw_control_program(seed))


def test_random_programs_with_pins_train_as_on_one_device():
    assert sum(check_control(draw_control_program(seed)) for seed in range(6)) > 3


def test_the_branch_not_taken_has_no_part_in_the_gradient(devices):
    def root(x):
        return sp.cond(x > 0, pinned("cpu:0", np.sqrt), pinned(last(devices), lambda x: x * 0), x)

    with sp.Job(lambda state, x: (state, sp.grad(root)(x)), {}, devices=devices) as job:
        assert [job.step(x) for x in (0.0, -1.0, 4.0)] == [0, 0, 0.25]


def test_only_the_taken_branch_has_effects(devices):
    def step(state, batch):
        pred = pinned("cpu:0", lambda: batch["k"] % 2 == 0)()
        total = sp.cond(pred, pinned("cpu:1", lambda total: total + batch["k"]), lambda total: total, state["total"])
        return {"total": total}, pinned(last(devices), lambda: total * 2)()

    with sp.Job(step, {"total": np.int64(0)}, devices=devices) as job:
        found = list(job.run({"k": k} for k in range(50)))
    assert found == [2 * sum(range(0, k + 1, 2)) for k in range(50)]


@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
def test_lookups_in_a_loop_keep_a_sparse_gradient(devices, layout):
    table, ids = np.random.default_rng(0).normal(size=(7, 2)), np.array([[0, 1, 2], [3, 4, 2], [0, 6, 5], [1, 1, 1]])

    def loss(table, batch):
        def body(carried):
            k, h = carried
            return k + 1, sp.cond(k % 2 == 0, lambda: h * table[batch["ids"][:, k]], lambda: np.sin(h))

        return sp.while_loop(lambda carried: carried[0] < batch["rounds"], body, (0, np.ones((4, 2))))[1].sum()

    def step(state, batch):
        gradient = sp.grad(loss)(state["table"], batch)
        return state, (gradient.indices, gradient.values)

    strategy = sp.Strategy(len(devices.devices), layouts={"table": layout})
    with sp.Job(step, {"table": table}, devices=devices, strategy=strategy) as job:
        for rounds, touched in ((0, []), (1, [0, 1, 3]), (3, [0, 1, 2, 3, 5])):
            batch = {"ids": ids, "rounds": rounds}
            indices, values = job.step(batch)
            assert indices.tolist() == touched
            gradient = sp.SparseRows(indices, values, table.shape)
            assert_gradient(lambda table, batch=batch: loss(table, batch), table, gradient)


def test_a_loop_inside_a_branch(devices):
    def f(w, pred):
        def looped():
            return sp.while_loop(lambda c: c[0] < 2, pinned("cpu:1", lambda c: (c[0] + 1, c[1] * w)), (0, 1.0))[1]

        return sp.cond(pred, looped, lambda: 2 * w)

    with sp.Job(lambda w, pred: (w, sp.grad(f)(w, pred)), 3.0, devices=devices) as job:
        assert (job.step(True), job.step(False)) == (6, 2)


@pytest.mark.parametrize("layout", ["single", "rows", "mirrored"])
def test_a_skipped_update_changes_nothing_and_no_table_is_copied(layout):
    optimizer, params = sp.optim.Adagrad(1, initial=0), {"table": sp.init.full((200_000, 8), 1)}

    def step(state, batch):
        loss, grads = sp.value_and_grad(lambda p: (p["table"][batch["id"]] * batch["x"][:, None]).sum())(state[0])
        state = sp.cond(np.isfinite(loss), lambda: optimizer.update(state[0], grads, state[1]), lambda: state)
        return state, state[0]["table"][batch["id"]][:, 0]

    options = {"devices": sp.Cluster.inline(2), "strategy": sp.Strategy(2, layouts={"*table*": layout})}
    with sp.Job(step, (params, optimizer.init(params)), **options) as job:
        assert job.step({"id": np.array([4, 5]), "x": np.float32([1, -1])}).tolist() == [0, 2]
        with allocations() as allocated:
            assert job.step({"id": np.array([4, 7]), "x": np.float32([1, np.inf])}).tolist() == [0, 1]
            assert job.step({"id": np.array([7, 8]), "x": np.float32([1, 1])}).tolist() == [0, 0]
        assert job.state[0]["table"][[4, 5, 6, 7], 0].tolist() == [0, 2, 1, 0]
    assert allocated.peak < 1_000_000


def test_an_error_inside_a_loop_releases_every_device(devices):
    def step(state, batch):
        def body(total, ids):
            return total + state["table"][ids].sum(), None

        return {**state, "total": sp.scan(body, state["total"], batch.T)[0]}, None

    strategy = sp.Strategy(len(devices.devices), layouts={"table": "rows"})
    with sp.Job(step, {"table": np.arange(5.0), "total": 0.0}, devices=devices, strategy=strategy) as job:
        with pytest.raises(sp.StepError, match="index 5 is out of range"):
            job.step(np.array([[1, 1], [1, 1], [1, 5]]))
        job.step(np.array([[1, 2], [3, 4], [0, 1]]))
        assert (job.steps, float(job.state["total"])) == (1, 11)


def test_ctrl_c_stops_a_loop_that_never_ends(devices, interrupt_after):
    def step(count, limit):
        return sp.while_loop(lambda k: k != limit, pinned("cpu:1", lambda k: k + 1), count), None

    with sp.Job(step, np.int64(0), devices=devices) as job:
        job.step(2)
        with pytest.raises(KeyboardInterrupt), interrupt_after(0.3):
            job.step(-1)
        job.step(5)
        assert (job.steps, int(job.state)) == (2, 5)


@pytest.mark.parametrize(
    ("other", "shown"),
    [
        (lambda x: x[:1], r"float64\[2\].*float64\[1\]"),
        (lambda x: x.astype(np.float32), r"float64\[2\].*float32\[2\]"),
        (lambda x: {"a": x}, r"float64\[2\].*\{'a': float64\[2\]\}"),
    ],
)
def test_differing_types_are_both_shown(other, shown):
    with pytest.raises(sp.TraceError, match=shown + r".*test_control\.py"):
        sp.trace(lambda x: sp.cond(x[0] > 0, lambda x: x, other, x), np.ones(2))
    with pytest.raises(sp.TraceError, match=shown):
        sp.trace(lambda x: sp.while_loop(lambda x: True, other, x), np.ones(2))


def recurrence(rounds):
    def loss(w, x):
        return sp.scan(lambda h, _: (np.tanh(h @ w + x), None), np.zeros_like(x), None, length=rounds)[0].sum()

    return loss


def test_a_long_loop_has_a_short_plan_and_keeps_only_what_it_carries():
    w, x = np.eye(16) / 2, np.ones((32, 16))
    sizes, peaks = [], {}
    for rounds in (10, 1000):
        with sp.Trainer(recurrence(rounds), w, sp.optim.SGD(0), **on((2, "mirrored", 1))) as trainer:
            for name, run in (("forward", partial(trainer.apply, recurrence(rounds))), ("gradient", trainer.step)):
                run(x)
                with allocations() as allocated:
                    run(x)
                peaks[name, rounds] = allocated.peak
            sizes.append(len(trainer.plan.placement))
    assert sizes[0] == sizes[1]
    assert peaks["forward", 1000] < peaks["forward", 10] + 20 * x.nbytes
    assert peaks["gradient", 1000] < 3 * 1000 * x.nbytes


@pytest.fixture
def traffic(monkeypatch):
    """A 1 for each message that a device sends, and a -1 as one is taken."""
    events, send, receive = [], Worker.send, Worker.receive

    def sending(*arguments):
        events.append(1)
        send(*arguments)

    def receiving(*arguments):
        arrays = receive(*arguments)
        events.append(-1)
        return arrays

    monkeypatch.setattr(Worker, "send", sending)
    monkeypatch.setattr(Worker, "receive", receiving)
    return events


def with_two_limits(rounds):
    def loss(w, x):
        def body(carried):
            k, left, h = carried
            return k + 1, left - 2, np.tanh(h @ w)

        return sp.while_loop(lambda c: (c[0] < 99) & (c[1] > 0), body, (0, 2 * rounds, x))[2].sum()

    return loss


@pytest.mark.parametrize("model", [recurrence, with_two_limits])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_replicas_count_a_loops_rounds_without_messages(model, microbatches, traffic):
    counts = []
    for rounds in (3, 30):
        with sp.Trainer(model(rounds), np.eye(16), sp.optim.SGD(0), **on((3, "mirrored", microbatches))) as trainer:
            trainer.step(np.ones((32, 16)))
        counts.append(len(traffic))
    assert counts[1] == 2 * counts[0] > 0


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(("maker", "reader"), [(0, 1), (1, 0), (1, 2)])
def test_a_device_that_only_sends_in_a_loop_does_not_run_ahead(maker, reader, replicas, traffic):
    def step(state, x):
        def body(carried, _):
            made = pinned(f"cpu:{maker}", lambda: carried[0] + 1)()
            return (made, pinned(f"cpu:{reader}", lambda: carried[1] + np.sin(made + x).sum())()), None

        return state, sp.scan(body, (0.0, 0.0), length=200)[0][1]

    x = np.arange(6000.0)
    with sp.Job(step, (), devices=sp.Cluster.inline(3), strategy=sp.Strategy(replicas)) as job:
        assert job.step(x) == pytest.approx(np.sin(np.arange(1, 201)[:, None] + x).sum())
    assert np.cumsum(traffic).max() < 20


def test_second_derivatives_pass_through_loops_and_branches():
    def f(w):
        def step(h, x):
            return sp.cond(x > 0, lambda: np.sin(h * w[0]) + x, lambda: h * h), h * x

        h, ys = sp.scan(step, w[1], w)
        return h * ys.sum()

    def norm_of_gradient(w):
        return np.square(sp.grad(f)(w)).sum()

    w = np.array([0.7, -0.4, 1.1])
    assert_gradient(norm_of_gradient, w, sp.grad(norm_of_gradient)(w))


def passing_messages(scan, p, bags):
    def layer(nodes, w):
        pooled = np.zeros_like(nodes, shape=(len(bags), 3))
        np.add.at(pooled, owners, nodes)
        return np.tanh(nodes @ w + pooled[owners]), (nodes**2).sum()

    owners = np.repeat(sp.asarray(np.arange(len(bags))), bags.lengths)
    nodes, sizes = scan(layer, p["table"][bags.values], p["w"])
    return np.sin(nodes).sum() + sizes.mean()


@every_plan
def test_a_loop_that_carries_ragged_values_trains_as_a_python_loop_does(plan):
    def unrolled(fn, carry, xs):
        ys = []
        for x in xs:
            carry, y = fn(carry, x)
            ys.append(y)
        return carry, np.stack(ys)

    rng, found = np.random.default_rng(0), []
    params = {"table": rng.normal(size=(7, 3)), "w": rng.normal(size=(4, 3, 3))}
    batches = [[[1, 2], [], [4, 4, 6]], [[], [5], []], [[0], [1, 2, 3, 6], [2]]]
    for scan, options in (sp.scan, on(plan, "table")), (unrolled, {}):
        with sp.Trainer(partial(passing_messages, scan), params, sp.optim.SGD(0.1), **options) as trainer:
            found.append([list(trainer.run(map(sp.Ragged.from_lists, batches))), fetched(trainer.params)])
    assert_close(*found)


def test_a_loop_that_carries_a_ragged_is_told_to_carry_its_values():
    with pytest.raises(sp.TraceError, match="carry its values"):
        sp.trace(lambda bags: sp.scan(lambda bags, _: (bags, None), bags, length=2), sp.Ragged.from_lists([[1], []]))


@pytest.mark.parametrize("rounds", [0, 1, 3])
@pytest.mark.parametrize("read", [0, 1])
@pytest.mark.parametrize(
    "change", [lambda x: np.concatenate([x, x[:1] ** 2]), lambda x: x[x < x.max()] * 1.5], ids=["grows", "shrinks"]
)
def test_a_carried_value_may_change_its_length_in_each_round(change, read, rounds):
    def loss(x):
        def body(carried):
            values, total, _, k = carried
            return change(values), total + np.sin(values).sum(), values * total, k + 1

        first = x[x > 0]
        return np.sum(sp.while_loop(lambda carried: carried[-1] < rounds, body, (first, 0.5, first, 0))[2 * read] ** 2)

    x = np.array([0.3, -1, 1.2, 0.7, 0.9])
    steps = np.eye(len(x)) * 1e-6
    assert_allclose(sp.grad(loss)(x), [(loss(x + h) - loss(x - h)) / 2e-6 for h in steps], atol=1e-5)


def test_each_round_draws_anew_and_the_gradient_sees_the_same_draws():
    def f(w):
        draws = sp.scan(lambda c, _: (c, w * sp.random.uniform((4,), dtype=np.float64)), 0, None, length=3)[1]
        return draws.sum(), draws

    graph = sp.trace(lambda w: sp.grad(f, has_aux=True)(w), np.ones(4))
    gradient, draws = evaluate(graph, {"w": np.ones(4)})
    assert len(np.unique(draws)) == 12
    assert_close(gradient, draws.sum(0))


def test_control_flow_survives_a_file_and_a_plans_graph_runs_in_the_interpreter(tmp_path):
    loss, w, x = recurrence(3), np.eye(2) / 3, np.arange(10.0).reshape(5, 2)
    sp.trace(lambda x: sp.value_and_grad(loss)(w, x), x).save(tmp_path / "graph")
    graph = sp.load(tmp_path / "graph")
    for runnable in (graph, sp.plan(graph, 3, sp.Strategy(3)).graph):
        assert_close(evaluate(runnable, {"x": x}), sp.value_and_grad(loss)(w, x))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_of_nothing_on_plain_arrays(reverse):
    last, ys = sp.scan(lambda total, x: (total + x.sum(), x), 1.0, np.zeros((0, 3)), reverse=reverse)
    assert (last, ys.shape) == (1.0, (0, 3))


def test_a_scan_on_plain_arrays_keeps_what_a_later_round_writes_over():
    def add(total, x):
        total += x
        return total, total

    assert sp.scan(add, np.zeros(1), np.ones((3, 1)))[1].tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("other", [[[10, 20], [30]], [[10], []]])
def test_scan_refuses_sizes_that_turn_out_to_differ(other):
    def step(state, bags):
        return state, sp.scan(lambda total, x: (total + x[0] * x[1], None), 0, [bag.values for bag in bags])[0]

    ids = sp.Ragged.from_lists([[1], [2]])
    with sp.Job(step, (), devices=sp.Cluster.inline(2)) as job:
        with pytest.raises(sp.StepError, match="one leading size"):
            job.step([ids, sp.Ragged.from_lists(other)])
        assert job.step([ids, sp.Ragged.from_lists([[10, 100], []])]) == 210


@pytest.mark.parametrize("length", [lambda n: n, lambda n: -1, lambda n: 2.5])
def test_scan_refuses_a_length_that_is_no_fixed_count(length):
    with pytest.raises(sp.TraceError, match="fixed whole number"):
        sp.trace(lambda n: sp.scan(lambda c, _: (c + 1, None), n, length=length(n))[0], 3)


def test_a_plain_scan_of_no_rounds_leaves_its_carry_alone():
    last, ys = sp.scan(lambda c, x: (np.add(c, 1, out=c), x), np.zeros(2), np.zeros((0, 3)))
    assert not last.any() and ys.shape == (0, 3)
