"""Lost devices, with and without checkpoints."""

import os
import signal
import time
from dataclasses import replace

import faults
import numpy as np
import pytest
from allocations import allocations
from faults import batches, bits, kill, state, train, trainer

import sparcel as sp
from sparcel.cluster import journal
from sparcel.cluster.checkpoint_folder import checkpoints_in
from sparcel.runtime import worker

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")


@pytest.fixture(scope="module")
def unbroken():
    with trainer(sp.Cluster.inline(2)) as job:
        return train(job), state(job)


@pytest.fixture
def fatal_commits(monkeypatch):
    """Each number put in the list is a commit, counted from now, at which a device spoils its table and dies."""
    doomed, commits = [], []

    def compile_(graph, peers):
        program = worker.Program(graph, peers)
        real = program.run

        def run(feeds, arrays):
            outputs, commit = real(feeds, arrays)

            def torn():
                commits.append(None)
                if len(commits) in doomed:
                    arrays["table"] += 1
                    raise SystemExit
                commit()

            return outputs, torn if peers._number == 1 else commit

        program.run = run
        return program

    monkeypatch.setitem(worker.COMPILERS, "cpu", compile_)
    return doomed


def test_seeded_kills_of_threads_end_with_the_unbroken_bits(tmp_path):
    rounds = faults.device_rounds(sp.Cluster.inline(3), range(8), tmp_path)
    assert {phase for phases in rounds for phase in phases} == set(faults.PHASES)


def test_seeded_kills_of_actors_end_with_the_unbroken_bits(tmp_path, actors):
    assert list(faults.device_rounds(actors, [1, 3], tmp_path))[-1][-1] == "recovery"


def test_a_killed_driver_ends_with_the_unbroken_bits(tmp_path):
    assert len(list(faults.driver_rounds([0, 1], tmp_path))) == 2


@pytest.mark.parametrize("commit", [1, 5, 9, 12])
def test_a_death_between_a_table_and_its_slots_applies_each_step_once(tmp_path, unbroken, fatal_commits, commit):
    fatal_commits.append(commit)
    with trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(tmp_path, every=5)) as job:
        assert (train(job), bits(state(job))) == (unbroken[0], bits(unbroken[1]))


def test_without_checkpoints_a_job_is_refused_until_it_is_restored(tmp_path, actors):
    with trainer(actors) as job:
        job.save(tmp_path)
        expected = list(job.run(batches(3)))
        kill(job, 1)
        start = time.monotonic()
        for attempt in (lambda: job.step(next(batches())), lambda: job.params["table"][0], lambda: job.save(tmp_path)):
            with pytest.raises(sp.DeviceLostError, match=r"cpu:1 was lost.*restore\(\)"):
                attempt()
        assert job.steps == 3 and time.monotonic() - start < 30  # well within the deadline for silence
        job.restore(tmp_path)
        assert list(job.run(batches(3))) == expected


def test_a_restore_replaces_a_device_that_died_while_idle(tmp_path, actors):
    with trainer(actors) as job:
        job.save(tmp_path)
        expected, deadline = list(job.run(batches(3))), time.monotonic() + 60
        kill(job, 1)
        while not job._engine.dispatcher.crew.lost() and time.monotonic() < deadline:
            time.sleep(0.05)
        job.restore(tmp_path)
        assert list(job.run(batches(3))) == expected


def test_a_stopped_actor_is_replaced_and_a_slow_one_is_not(tmp_path, unbroken, actors, monkeypatch, caplog):
    monkeypatch.setattr(actors._provider, "_options", replace(actors._provider._options, timeout=1))
    with trainer(actors, checkpoints=sp.Checkpoints(tmp_path, every=5)) as job:
        pids, losses = [device.pid for device in actors.devices], []
        for loss in job.run(batches(6)):  # its first step loads or compiles kernels
            losses.append(loss)
            if len(losses) == 3:
                assert [device.pid for device in actors.devices] == pids
                os.kill(pids[1], signal.SIGSTOP)
    assert "cpu:1 was lost: its process has been stopped for 1 s" in caplog.text
    np.testing.assert_allclose(losses, unbroken[0][:6], rtol=1e-6)


def test_with_no_room_the_job_goes_on_with_fewer_devices(tmp_path, unbroken):
    cluster = sp.Cluster.inline(3)
    with trainer(cluster, checkpoints=sp.Checkpoints(tmp_path, every=5)) as job:

        def act(phase):
            if job.steps == 8 and len(cluster.devices) == 3:
                cluster._hardware = sp.Cluster.inline(2)._hardware
                kill(job, 2)

        with faults.on_each_message(act):
            np.testing.assert_allclose(train(job), unbroken[0], rtol=1e-5)
        assert list(job.plan.subgraphs) == ["cpu:0", "cpu:1"]
        np.testing.assert_allclose(job.params["table"], unbroken[1]["table"], atol=1e-6)


def test_retries_are_capped_and_the_job_can_still_go_on(tmp_path, unbroken, fatal_commits):
    fatal_commits += [2, 3, 4]
    with trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(tmp_path, retries=2)) as job:
        with pytest.raises(sp.DeviceLostError, match="gave up after 2 recoveries"):
            train(job)
        assert job.steps == 2
        assert job.step(faults.examples(faults.BATCH, 2)) == unbroken[0][2]


def test_a_damaged_checkpoint_ends_a_recovery_with_its_name(tmp_path):
    with trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(tmp_path, every=2)) as job:
        list(job.run(batches(3)))
        checkpoints_in(tmp_path)[-1].write_bytes(b"")
        kill(job, 0)
        for _ in range(2):
            with pytest.raises(sp.DeviceLostError, match=r"cpu:0 was lost.*cannot recover.*step-2.npz' is damaged"):
                job.step(next(batches()))


def test_an_interrupted_recovery_is_begun_again(tmp_path, unbroken):
    with trainer(sp.Cluster.inline(2), checkpoints=sp.Checkpoints(tmp_path)) as job:
        list(job.run(batches(4)))
        for message in (1, 9, 22):
            left = [message]

            def act(phase, left=left):
                left[0] -= phase == "recovery"
                if not left[0]:
                    left[0] = -1
                    signal.raise_signal(signal.SIGINT)

            if message == 1:
                kill(job, 0)
            with faults.on_each_message(act), pytest.raises(KeyboardInterrupt):
                job.step(faults.examples(faults.BATCH, 4))
        assert job.step(faults.examples(faults.BATCH, 4)) == unbroken[0][4]


def test_a_replay_uses_the_rates_that_the_steps_had(tmp_path):
    rate = [1.0]
    optimizer, checkpoints = sp.optim.SGD(lambda step: rate[0]), sp.Checkpoints(tmp_path)
    with sp.Trainer(lambda w, x: w * x, np.float64(0), optimizer, checkpoints=checkpoints) as job:
        job.step(1.0)
        rate[0] = 0.25
        job.step(1.0)
        kill(job, 0)
        assert float(job.params) == -1.25


def test_batches_wait_for_a_replay_in_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "MEMORY_BYTES", 1 << 20)
    with sp.Job(lambda s, x: (s * 0.5 + x.mean(), ()), 0.0, checkpoints=sp.Checkpoints(tmp_path)) as job:
        job.step(np.zeros(1 << 15))
        with allocations() as allocated:
            list(job.run(np.full(1 << 15, float(k)) for k in range(100)))
        before = float(job.state)
        kill(job, 0)
        assert float(job.state) == before == pytest.approx(196) and allocated.held < 4 << 20
    assert [path.name for path in tmp_path.iterdir()] == [".sparcel-lock"]
