"""What `steps` and the state say after failures and interrupts, and what a long run leaves behind."""

import gc
import json
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import faults
import numpy as np
import pytest
from allocations import allocations
from faults import bits, examples, state, trainer

import sparcel as sp
from sparcel.runtime.socket_mailbox import SocketMailbox

BATCHES = [examples(8, k) for k in range(10)]

LONG_RUN = """
import json
import endurance
import sparcel as sp

with sp.Cluster.local(2) as cluster:
    print(json.dumps(endurance.growth(cluster, steps=2000)))
"""


def after(batches):
    with trainer(sp.Cluster.inline(2)) as job:
        list(job.run(batches))
        return bits(state(job))


@pytest.mark.parametrize("guarded", [False, True])
def test_a_failed_batch_is_named_and_the_job_goes_on_without_it(tmp_path, guarded):
    bad = {**BATCHES[2], "id": np.array([0] * 7 + [faults.ROWS])}
    with trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(tmp_path) if guarded else None) as job:
        with pytest.raises(sp.StepError, match=r"on cpu:\d.*not applied, counting from 1: batch 3 and batch 4$"):
            list(job.run([*BATCHES[:2], bad, *BATCHES[3:]]))
        assert job.steps == 2
        if guarded:  # nor is it replayed
            faults.kill(job, 0)
        list(job.run(BATCHES[3:]))
        assert bits(state(job)) == after(BATCHES[:2] + BATCHES[3:])


def test_a_break_leaves_the_batch_ahead_unapplied():
    with trainer(sp.Cluster.inline(2)) as job:
        for _ in job.run(BATCHES):
            if job.steps == 3:
                break
        assert bits(state(job)) == after(BATCHES[:3]) and job.steps == 3


def test_ctrl_c_at_any_message_leaves_steps_truthful(tmp_path):
    with trainer(sp.Cluster.inline(2)) as job:
        job.save(tmp_path)
        expected = [bits(state(job))] + [bits(state(job)) for _ in job.run(BATCHES[:4])]
        for message in range(1, 30):
            job.restore(tmp_path)
            left = [message]

            def act(phase, left=left):
                left[0] -= 1
                if not left[0]:
                    signal.raise_signal(signal.SIGINT)

            with faults.on_each_message(act), pytest.raises(KeyboardInterrupt):
                list(job.run(BATCHES[:4]))
            assert bits(state(job)) == expected[job.steps]
            list(job.run(BATCHES[job.steps : 4]))
            assert bits(state(job)) == expected[4]


def test_memory_and_descriptors_stay_flat():
    """In a new driver: this one gains megabytes while idle, as Linux fills in the huge pages of other tests' arrays."""
    growth = json.loads(subprocess.check_output([sys.executable, "-c", LONG_RUN], cwd=Path(faults.__file__).parent))
    assert max(memory for memory, _ in growth.values()) < 2 << 20, growth
    assert [descriptors for _, descriptors in growth.values()] == [0, 0, 0]


@pytest.mark.parametrize(("replicas", "awake"), [(1, True), (2, False)])
def test_the_driver_waits_awake_only_on_a_core_of_its_own(monkeypatch, replicas, awake):
    monkeypatch.setattr("sparcel.cluster.cluster.cores", lambda: 2)
    strategy, waits, wait = sp.Strategy(replicas, layouts={"*": "single"}), [], SocketMailbox._wait
    with (
        sp.Cluster.local(2) as cluster,
        sp.Job(lambda s, x: (s + x.sum(), ()), 0.0, devices=cluster, strategy=strategy) as job,
    ):
        monkeypatch.setattr(SocketMailbox, "_wait", lambda *given: waits.append(given) or wait(*given))
        job.step(np.ones(8))
        assert bool(waits) == awake and np.asarray(job.state) == 8


def test_a_failed_step_leaves_the_last_timeline(tmp_path):
    with sp.Job(lambda table, ids: (table, table[ids]), np.ones(3)) as job:
        job.timeline(np.array([0]), tmp_path / "step.json")
        before = (tmp_path / "step.json").read_text()
        with pytest.raises(sp.StepError):
            job.timeline(np.array([3]), tmp_path / "step.json")
    assert before and (tmp_path / "step.json").read_text() == before


@pytest.mark.parametrize(("memory", "warnings"), [("4MiB", 1), ("1GiB", 0), (None, 0)])
def test_bags_that_may_outgrow_a_devices_memory_are_pointed_out_once(memory, warnings, caplog):
    def step(table, bags):
        return table, np.sort(table[bags.values]).sum()

    with sp.Job(step, np.ones((10, 64), np.float32), devices=sp.Cluster.inline(1, memory=memory)) as job:
        for count in (1, 100, 20_000, 30_000):
            assert job.step(sp.Ragged.from_lists([[0] * count, *[[]] * 50_000])) == 64 * count
    assert caplog.text.count("may go over its memory") == caplog.text.count("20,000 entries") == warnings


def test_a_timeline_is_of_one_real_step(tmp_path):
    with trainer(sp.Cluster.inline(2)) as job:
        with pytest.raises(FileNotFoundError):
            job.timeline(BATCHES[0], tmp_path / "absent" / "step.json")
        job.timeline(BATCHES[0], tmp_path / "step.json")
        assert bits(state(job)) == after(BATCHES[:1])
    trace = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    rows = {event["args"]["name"]: event["tid"] for event in trace if event["ph"] == "M"}
    assert list(rows) == ["cpu:0", "cpu:1"]
    for device, row in rows.items():
        *nodes, wait, commit = events = [event for event in trace if event["ph"] == "X" and event["tid"] == row]
        assert (wait["name"], commit["name"]) == ("wait for commit", "commit")
        assert {"kernel", "send", "wait"} <= {event["cat"] for event in nodes}
        assert all(event["name"] in job.plan.subgraphs[device] for event in nodes)
        assert 0 <= events[0]["ts"] < wait["ts"] <= commit["ts"]


@pytest.mark.parametrize("first", [sp.init.normal((3,)), np.ones(3)], ids=["initialiser", "array"])
def test_a_seed_is_any_kind_of_whole_number(first):
    def stepped(seed):
        with sp.Trainer(lambda w, _: w @ sp.random.normal((3,)), first, sp.optim.SGD(1), seed=seed) as job:
            job.step(())
            return np.asarray(job.params).tolist()

    assert stepped(np.uint8(7)) == stepped(7) != stepped(8)
    with pytest.raises(sp.SparcelError, match=r"seed must be a whole number, not 7\.5"):
        stepped(7.5)


def test_a_closed_job_or_cluster_says_so():
    with sp.Cluster.inline(2) as cluster:
        first, second = trainer(cluster), trainer(cluster)
        first.close()
        with pytest.raises(sp.SparcelError, match="job is closed"):
            first.step(BATCHES[0])
        second.step(BATCHES[0])
    for attempt in (lambda: second.step(BATCHES[0]), lambda: trainer(cluster)):
        with pytest.raises(sp.SparcelError, match="cluster is closed"):
            attempt()


def test_a_session_refuses_a_feed_that_names_no_input():
    with (
        sp.Session(sp.trace(lambda x: x + 1, np.ones(2))) as session,
        pytest.raises(sp.StepError, match=r"'y'.*\['x'\]"),
    ):
        session.run({"x": np.ones(2), "y": np.ones(2)})


def test_a_finished_run_holds_no_result_until_the_next_collection(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    with sp.Job(lambda total, x: (total + x.sum(), x * 2), 0.0) as job:
        results = [weakref.ref(result) for result in job.run([np.ones(3)] * 2)]
        assert [result() is None for result in results] == [True, True]


@pytest.mark.parametrize(
    ("memory", "constant_bytes", "plans"), [(None, 8, 70), ("1GiB", 8, 140), (None, 1 << 20, 140)], ids=str
)
def test_plans_for_many_shapes_are_kept_while_they_take_little_memory(memory, constant_bytes, plans, caplog):
    constant, made = np.arange(constant_bytes / 8), []

    def step(total, x):
        return total + x.sum(), (x.sum() * constant).max()

    with sp.Job(step, 0.0, devices=sp.Cluster.inline(1, memory)) as job:
        for length in [*range(1, 71)] * 2:
            job.step(np.ones((2, length)))
            made.append(job.plan)
        assert np.asarray(job.state) == 2 * 70 * 71
    assert len({*map(id, made)}) == plans
    assert caplog.text.count("only 32 plans are kept") == (plans > 70)


def test_functions_that_are_used_once_are_let_go_and_a_steps_shapes_are_not(caplog):
    traces, captured = [], []

    def step(total, x):
        traces.append(x.shape)
        return total + x.sum(), ()

    with sp.Job(step, 0.0) as job:
        for k in range(200):
            job.step(np.ones(1 + k % 100))
            captured.append(weakref.ref(array := np.ones(3)))
            job.apply(lambda total, _, array=array: total * len(array), ())
        gc.collect()
        assert sum(ref() is not None for ref in captured) <= 64
    assert len(traces) == 1 + 100  # the first is traced twice, to see that it repeats
    assert not caplog.text


def test_a_plan_keeps_no_copy_of_a_broadcast_constant():
    def loss(w, x):
        return ((x.reshape(-1, 4) @ w).reshape(8, 128, -1).mean((0, 2)) * np.linspace(1, 2, 128)).sum()

    with sp.Trainer(loss, np.ones((4, 2048)), sp.optim.SGD(0.1)) as job, allocations() as allocated:
        job.step(np.ones((8, 128, 4)))
    assert allocated.held < allocated.peak / 4
