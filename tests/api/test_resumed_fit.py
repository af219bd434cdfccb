"""A fit that is interrupted goes on at its next batch."""

import signal

import faults
import pytest
from faults import bits, examples, state, trainer

import sparcel as sp

DATA, OPTIONS = examples(27), {"batch_size": 8, "epochs": 3, "validation": examples(8)}


@pytest.fixture(scope="module")
def unbroken():
    with trainer() as job:
        return job.fit(DATA, **OPTIONS), bits(state(job))


def interrupted(job, steps, data=DATA):
    def act(phase):
        if phase == "update" and job.steps == steps - 1:
            signal.raise_signal(signal.SIGINT)

    with faults.on_each_message(act), pytest.raises(KeyboardInterrupt):
        job.fit(data, **OPTIONS)
    assert job.steps == steps


@pytest.mark.parametrize("steps", [1, 4, 6, 12])
def test_in_the_same_process(tmp_path, unbroken, steps):
    with trainer(checkpoints=sp.Checkpoints(tmp_path)) as job:
        interrupted(job, steps)
        assert (job.fit(DATA, **OPTIONS), bits(state(job))) == unbroken


@pytest.mark.parametrize("steps", [1, 4, 5, 11])
def test_in_a_new_job(tmp_path, unbroken, steps):
    with trainer(checkpoints=sp.Checkpoints(tmp_path, every=2)) as job:
        interrupted(job, steps)
    for _ in range(2):  # the second time there is nothing left to do
        with trainer(checkpoints=sp.Checkpoints(tmp_path, every=2)) as job:
            assert (job.fit(DATA, **OPTIONS), bits(state(job))) == unbroken


def test_from_a_function_of_the_epoch(tmp_path):
    def data(epoch):
        return (examples(8, 10 * epoch + k) for k in range(3))

    with trainer() as job:
        expected = job.fit(data, **OPTIONS)
    with trainer(checkpoints=sp.Checkpoints(tmp_path, every=2)) as job:
        interrupted(job, 5, data)
    with trainer(checkpoints=sp.Checkpoints(tmp_path, every=2)) as job:
        assert job.fit(data, **OPTIONS) == expected


def test_more_epochs_go_on_and_new_data_starts_afresh(tmp_path, unbroken):
    with trainer(checkpoints=sp.Checkpoints(tmp_path)) as job:
        job.fit(DATA, **(OPTIONS | {"epochs": 1}))
    with trainer(checkpoints=sp.Checkpoints(tmp_path)) as job:
        assert job.fit(DATA, **OPTIONS) == unbroken[0]
    with trainer(checkpoints=sp.Checkpoints(tmp_path)) as job:
        assert len(job.fit(examples(27, seed=1), **OPTIONS).loss) == 12 and job.steps == 24


def test_a_callback_that_stopped_it_is_remembered(tmp_path):
    for _ in range(2):
        with trainer(checkpoints=sp.Checkpoints(tmp_path)) as job:
            job.fit(DATA, **OPTIONS, callbacks=[lambda *_: True])
            assert job.steps == 4


def test_restore_resumes_only_a_fit_that_was_under_way(tmp_path, unbroken):
    with trainer() as job:
        job.fit(DATA, **OPTIONS, callbacks=[lambda job, _: job.save(tmp_path / str(job.steps))])
        job.save(tmp_path / "after")
        job.restore(tmp_path / "4")
        assert (job.fit(DATA, **OPTIONS), bits(state(job))) == unbroken
        job.restore(tmp_path / "after")
        assert len(job.fit(DATA, **OPTIONS).loss) == 12 and job.steps == 24


def test_an_abandoned_fit_is_not_resumed_once_another_has_ended(tmp_path):
    with trainer() as job:
        interrupted(job, 5)
        job.fit(DATA, **OPTIONS)
        job.save(tmp_path)
        job.restore(tmp_path)
        assert len(job.fit(DATA, **OPTIONS).loss) == 12 and job.steps == 29


def back_to_the_best(job, best):
    if not job.steps:
        job.fit(DATA, **OPTIONS, callbacks=[lambda job, history: len(history.loss) == 8 and job.save(best)])
        job.restore(best)
    job.fit(examples(27, seed=1), **OPTIONS)


def back_to_the_start(job, best):
    if not job.steps:
        job.save(best)
    job.fit(DATA, **OPTIONS, callbacks=[lambda job, history: len(history.loss) == 4 and not job.restore(best)])


def back_in_a_callback(job, best):
    def roll_back(job, history):
        if job.steps == len(history.loss):
            (job.save if job.steps == 4 else job.restore)(best)

    job.fit(DATA, **OPTIONS, callbacks=[roll_back])


def with_a_fit_in_a_callback(job, best):
    job.fit(DATA, **OPTIONS, callbacks=[lambda job, _: job.fit(examples(8), batch_size=8)])


@pytest.mark.parametrize("script", [back_to_the_best, back_to_the_start, back_in_a_callback, with_a_fit_in_a_callback])
def test_a_script_that_restores_or_nests_ends_alike_when_run_again(script, tmp_path):
    ends = []
    for _ in range(2):
        with trainer(checkpoints=sp.Checkpoints(tmp_path / "run", every=3)) as job:
            script(job, tmp_path / "best")
            ends.append((job.steps, bits(state(job))))
    assert ends[0] == ends[1]


def test_an_iterator_that_is_used_up_is_reported(caplog):
    batches = iter([examples(8)])
    with trainer() as job:
        job.fit(lambda epoch: batches, epochs=2)
    assert [record.message[:22] for record in caplog.records if record.levelname == "WARNING"] == [
        "epoch 1 has no batches"
    ]


@pytest.mark.parametrize(("last_epoch", "steps"), [(2, 12), (3, 8)])
def test_a_fit_that_went_back_and_failed_goes_on_from_the_state_that_it_left(last_epoch, steps, tmp_path):
    def roll_back(job, history):
        if len(history.loss) <= 8:
            (job.save if len(history.loss) == 4 else job.restore)(tmp_path / "best")
        if len(history.loss) == 4 * last_epoch:
            raise KeyboardInterrupt

    with trainer(checkpoints=sp.Checkpoints(tmp_path / "run")) as job:
        with pytest.raises(KeyboardInterrupt):
            job.fit(DATA, **OPTIONS, callbacks=[roll_back])
        job.fit(DATA, **OPTIONS)
        assert job.steps == steps


@pytest.mark.parametrize(("resume", "steps"), [(True, 12), (False, 4 + 12)])
def test_a_fit_that_went_back_and_stopped_goes_on_unless_it_is_told_not_to(resume, steps, tmp_path):
    def stop_early(job, history):
        if len(history.loss) == 4:
            return job.save(tmp_path / "best")
        job.restore(tmp_path / "best", resume=resume)
        return True

    with trainer(checkpoints=sp.Checkpoints(tmp_path / "run")) as job:
        job.fit(DATA, **OPTIONS, callbacks=[stop_early])
    with trainer() as job:
        job.restore(tmp_path / "run")
        job.fit(DATA, **OPTIONS)
        assert job.steps == steps


@pytest.mark.parametrize(("resume", "steps"), [(True, 12), (False, 4 + 12)])
def test_a_restore_may_leave_out_the_fit_that_was_under_way(resume, steps, tmp_path, caplog):
    with trainer(checkpoints=sp.Checkpoints(tmp_path / "old", every=4)) as job:
        interrupted(job, 5)
    with trainer(checkpoints=sp.Checkpoints(tmp_path / "run")) as job:
        job.restore(tmp_path / "old", resume=resume)
        job.save(tmp_path / "copy")
    for folder in ("copy", "run"):
        with trainer() as job:
            job.restore(tmp_path / folder)
            job.fit(DATA, **OPTIONS)
            assert job.steps == steps
    assert ("resume=False" in caplog.text) == resume


def test_rows_that_are_set_up_after_a_restore_survive_a_rerun(tmp_path):
    def set_up(job):
        if not job.steps:
            job.restore(tmp_path / "old", grow=True)
            job.params["table"][faults.ROWS :] = 7.0

    with trainer() as job:
        job.step(DATA)
        job.save(tmp_path / "old")
    for _ in range(2):
        with trainer(rows=faults.ROWS + 2, checkpoints=sp.Checkpoints(tmp_path / "run")) as job:
            set_up(job)
            job.step(DATA)
            assert (job.params["table"][faults.ROWS :] == 7).all()
