"""Saving and restoring, and the files themselves."""

import errno
import io
import os
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import faults
import numpy as np
import pytest
from allocations import allocations
from faults import batches, bits, state, trainer

import sparcel as sp
from sparcel.cluster import checkpoint_file
from sparcel.cluster.checkpoint_folder import checkpoints_in
from sparcel.graph.codec import pack, unpack
from sparcel.graph.types import DTYPES

GOLDEN = Path(__file__).parent / "golden" / "checkpoint-1.npz"


def counter(first, **options):
    return sp.Job(lambda s, x: ({name: value + x for name, value in s.items()}, x), first, **options)


def saved(folder):
    with counter({"a": np.arange(6.0).reshape(3, 2), "b": np.float64(1)}) as job:
        job.step(1.0)
        job.save(folder)
    return checkpoints_in(folder)[-1]


def test_a_checkpoint_restores_on_other_devices_and_layouts(tmp_path):
    steps = [faults.examples(8, k) for k in range(4)]
    with trainer() as unbroken:
        losses, expected = list(unbroken.run(steps)), state(unbroken)
    with trainer(sp.Cluster.inline(2), strategy=sp.Strategy(layouts={"*": "rows"})) as first:
        list(first.run(steps[:2]))
        first.save(tmp_path)
    with trainer(sp.Cluster.inline(3), strategy=sp.Strategy(layouts={"*": "mirrored"}), seed=9) as second:
        second.restore(tmp_path)
        assert second.steps == 2
        np.testing.assert_allclose(list(second.run(steps[2:])), losses[2:], rtol=1e-5)
        assert set(second.plan.layouts.values()) == {"mirrored"}
        found = state(second)
    assert found["optimizer/step"] == 4 and any("slots" in name for name in found)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-7)


def test_layouts_are_kept_and_explained_unless_a_table_has_grown(tmp_path):
    def plan(rows, restored):
        with trainer(sp.Cluster.inline(2), rows, strategy=None) as job:
            if restored:
                job.restore(tmp_path, grow=True)
            job.step(faults.examples(8192))
            if rows == faults.ROWS:
                job.save(tmp_path)
            return job.plan

    first, again = plan(faults.ROWS, restored=False), plan(faults.ROWS, restored=True)
    assert again.layouts == first.layouts and "note" not in str(again)
    assert "because the checkpoint has it so" in again.explain("table")
    assert plan(2_000_000, restored=True).layouts == plan(2_000_000, restored=False).layouts != first.layouts


def test_a_running_job_goes_back_and_may_overwrite_what_it_read(tmp_path):
    with trainer(sp.Cluster.inline(2)) as job:
        list(job.run(batches(2)))
        job.save(tmp_path)
        table, expected = job.params["table"], (list(job.run(batches(3))), bits(state(job)))
        job.restore(tmp_path)
        job.save(tmp_path)
        assert [path.name for path in checkpoints_in(tmp_path)] == ["000002-step-2.npz"]
        assert (list(job.run(batches(3))), bits(state(job))) == expected
        assert np.asarray(table).tobytes() == expected[1]["table"]


def test_a_file_that_is_written_over_after_its_check_is_not_read(tmp_path):
    with counter({"a": np.zeros((3, 2)), "b": np.float64(0)}) as job:
        job.save(tmp_path / "other")
        job.restore(path := saved(tmp_path))
        path.write_bytes(checkpoints_in(tmp_path / "other")[0].read_bytes().ljust(path.stat().st_size))
        with pytest.raises(sp.FormatError, match="written over"):
            job.step(1.0)


def test_a_session_saves_its_variables(tmp_path):
    graph = sp.trace(lambda w, x: w + x, sp.init.zeros((3,)), np.ones(3, np.float32))
    graph.updates = {"w": graph.outputs[0]}
    with sp.Session(graph, checkpoints=sp.Checkpoints(tmp_path, every=2)) as session:
        for _ in range(3):
            session.run({"x": np.ones(3)})
    with sp.Session(graph) as session:
        session.restore(tmp_path)
        assert session.run({"x": np.ones(3)})[0].tolist() == [3, 3, 3]


def test_numpy_reads_every_dtype_shape_and_name(tmp_path):
    arrays = {name: np.arange(6).reshape(2, 3).astype(dtype) for name, dtype in DTYPES.items()}
    arrays |= {"scalar": np.float32(2), "no rows": np.zeros((0, 3)), "mlp/0/w": np.zeros((3, 0))}
    odd = {"../up": np.ones(2), "/root": np.ones(3), "nul\0\udc80é": np.ones(4)}
    with sp.Job(lambda s, x: (s, x), arrays | odd) as job:
        job.save(tmp_path)
        job.restore(tmp_path)
        restored = {name: np.asarray(handle) for name, handle in job.state.items()}
    with np.load(checkpoints_in(tmp_path)[0]) as archive:
        assert not any(name.startswith("/") or ".." in name for name in archive)
        for found, expected in (
            (archive, arrays),
            (sp.read_checkpoint(tmp_path), arrays | odd),
            (restored, arrays | odd),
        ):
            for name, array in expected.items():
                np.testing.assert_array_equal(found[name], array, strict=True)
                assert found[name].flags.aligned


def test_the_golden_file_still_restores():
    with counter({"a": np.zeros((3, 2)), "b": np.float64(0)}) as job:
        job.restore(GOLDEN)
        assert (job.steps, float(job.state["b"])) == (1, 2)
        assert np.asarray(job.state["a"]).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_tables_grow_from_their_initialisers(tmp_path):
    with trainer(sp.Cluster.inline(2)) as small:
        list(small.run(batches(2)))
        small.save(tmp_path)
    old = sp.read_checkpoint(tmp_path)
    with trainer(sp.Cluster.inline(3), rows=70) as large:
        fresh = state(large)
        large.step({"id": np.array([60, 69]), "y": np.ones(2, np.float32)})
        with pytest.raises(sp.FormatError, match=r"'table' is float32\[50, 4\] in it and float32\[70, 4\].*grow=True"):
            large.restore(tmp_path)
        large.restore(tmp_path, grow=True)
        large.apply(lambda p, ids: p["table"][ids], np.arange(3))  # which puts the table on the devices
        for name, array in state(large).items():
            grown = np.concatenate([old[name], fresh[name][50:]]) if "table" in name else old[name]
            np.testing.assert_array_equal(array, grown)


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        ({"a": np.zeros((3, 2))}, "it has 'b', which the model lacks"),
        ({"a": np.zeros((3, 2)), "b": 0.0, "c": 0.0}, "it lacks 'c'"),
        ({"a": np.zeros((2, 2)), "b": 0.0}, r"'a' is float64\[3, 2\] in it and float64\[2, 2\] in the model$"),
        ({"a": np.zeros((4, 3)), "b": 0.0}, r"float64\[4, 3\] in the model$"),
        ({"a": np.zeros((3, 2), np.float32), "b": 0.0}, "float32"),
        ({"a": np.zeros((3, 2)), "b": np.zeros(1)}, "'b' is"),
    ],
)
def test_another_model_is_refused_before_anything_changes(tmp_path, model, difference):
    saved(tmp_path)
    with counter(model) as job:
        job.step(5.0), job.step(2.0)
        with pytest.raises(sp.FormatError, match=difference):
            job.restore(tmp_path, grow=True)
        assert job.steps == 2 and all((np.asarray(handle) == 7).all() for handle in job.state.values())
    with pytest.raises(sp.FormatError, match="does not match"):
        counter(model, checkpoints=sp.Checkpoints(tmp_path))
    saved(tmp_path)  # the refused job has let go of the folder


def test_any_flipped_byte_or_lost_tail_is_found(tmp_path):
    path = saved(tmp_path)
    whole = path.read_bytes()

    def flipped(k):
        return whole[:k] + bytes([whole[k] ^ 1 << k % 8]) + whole[k + 1 :]

    for damaged in [*map(flipped, range(len(whole))), *(whole[:k] for k in range(0, len(whole), 7))]:
        path.write_bytes(damaged)
        with pytest.raises(sp.FormatError, match=path.name):
            sp.read_checkpoint(tmp_path)
    path.write_bytes(flipped(whole.index(np.float64(5).tobytes())))
    with pytest.raises(sp.FormatError, match="damaged in the array 'a'"):
        sp.read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "upgrade Sparcel"),
        ({"sparcel": "graph"}, "another kind"),
        ({"steps": -1}, "not a count"),
        ({"seed": "x"}, "invalid literal"),
        ({"positions": [{"data": 1}]}, "not text"),
        ({"arrays": {"a": ("object", (1,), 0)}}, "object"),
        ({"arrays": {"a": ("int8", (2**32, 2**32), 0)}}, "within the file"),
        ({"arrays": {"a": ("int8", (0, 2**62, 2**62), 0)}}, "ValueError"),
        ({"arrays": {"a": ("int8", (-1,), 8)}}, "not a count"),
        ({"arrays": {"a": ("int8", (8,), 0), "b": ("int8", (8,), 4)}}, "within the file"),
    ],
)
def test_a_manifest_is_not_trusted_for_its_checksum(tmp_path, change, complaint):
    with zipfile.ZipFile(GOLDEN) as golden, zipfile.ZipFile(made := io.BytesIO(), "w") as archive:
        archive.writestr("manifest.msgpack", pack(unpack(golden.read("manifest.msgpack")) | change))
        archive.comment = b"00000000"
    (tmp_path / "c.npz").write_bytes(made.getvalue()[:-8] + b"%08x" % zlib.crc32(made.getvalue()))
    with pytest.raises(sp.FormatError, match=complaint):
        sp.read_checkpoint(tmp_path / "c.npz")


def test_other_things_are_not_checkpoints(tmp_path):
    np.savez(tmp_path / "plain.npz", a=np.ones(3))
    np.savez_compressed(tmp_path / "small.npz", a=np.ones(3))
    os.mkfifo(tmp_path / "pipe")
    for name in ("", "absent", "plain.npz", "small.npz", "pipe"):
        with pytest.raises(sp.FormatError):
            sp.read_checkpoint(tmp_path / name)
    with pytest.raises(sp.SparcelError, match="cannot be a folder"):
        saved(tmp_path / "plain.npz")


@pytest.mark.parametrize("options", [{"every": 0}, {"keep": 0}, {"every": 1.5}, {"retries": -1}, {"directory": 3}])
def test_bad_options_are_refused(options):
    with pytest.raises(sp.SparcelError, match=next(iter(options))):
        sp.Checkpoints(**({"directory": "x"} | options))


def test_the_newest_are_kept_and_the_folder_is_locked(tmp_path):
    (tmp_path / "notes.npz").write_text("mine")
    checkpoints = sp.Checkpoints(tmp_path, every=2, keep=2)
    with counter({"n": 0}, checkpoints=checkpoints) as job:
        list(job.run([1] * 7))
        with pytest.raises(sp.SparcelError, match="another job"):
            counter({"n": 0}, checkpoints=checkpoints)
        with pytest.raises(sp.SparcelError, match="another job"):
            saved(tmp_path)
        assert sp.read_checkpoint(tmp_path)["n"] == 6
    assert sorted(path.name for path in tmp_path.glob("*.npz")) == [
        "000002-step-4.npz",
        "000003-step-6.npz",
        "notes.npz",
    ]


def test_a_job_starts_from_the_newest_whole_checkpoint(tmp_path, caplog):
    checkpoints = sp.Checkpoints(tmp_path, every=2, keep=2)
    with counter({"n": 0}, checkpoints=checkpoints) as job:
        list(job.run([1] * 4))
    older, newer = checkpoints_in(tmp_path)
    newer.write_bytes(b"")
    with counter({"n": 0}, checkpoints=checkpoints) as job:
        assert job.steps == int(job.state["n"]) == 2 and newer.name in caplog.text
    older.write_bytes(b"")
    with pytest.raises(sp.FormatError, match="damaged"):
        counter({"n": 0}, checkpoints=checkpoints)


def test_a_full_disk_at_each_write_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    previous, left = saved(tmp_path).read_bytes(), [0]

    def failing(real):
        def call(*arguments):
            left[0] -= 1
            if left[0] == -1:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        return call

    for owner, name in ((checkpoint_file._Tally, "write"), (os, "fsync"), (os, "replace")):
        monkeypatch.setattr(owner, name, failing(getattr(owner, name)))
    with counter({"a": np.zeros((3, 2)), "b": 0.0}) as job:
        for writes in range(100):
            left[0] = writes
            try:
                job.save(tmp_path)
                break
            except sp.StepError as error:
                assert "No space left" in str(error) and not (tmp_path / ".sparcel-draft").exists()
                assert checkpoints_in(tmp_path)[0].read_bytes() == previous
    assert 15 < writes < 99 and sp.read_checkpoint(tmp_path)["b"] == 0


KILLED_WRITER = """
import itertools, os, signal, sys
import numpy as np, sparcel as sp
from sparcel.cluster import checkpoint_file

def fatal(real):
    def call(*arguments):
        if next(calls) == writes:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments)
    return call

import sparcel.runtime.worker
for writes in itertools.count():
    if not os.fork():
        job, calls = sp.Job(None, {"a": np.zeros((3000, 2)), "b": 0.0}), itertools.count()
        for owner, name in ((checkpoint_file._Tally, "write"), (os, "fsync"), (os, "replace"), (os, "unlink")):
            setattr(owner, name, fatal(getattr(owner, name)))
        job.save(sys.argv[1])
        os._exit(0)
    status, arrays = os.wait()[1], sp.read_checkpoint(sys.argv[1])
    print(len(arrays["a"]), arrays["b"])
    if status != signal.SIGKILL:
        sys.exit(status)
"""


def test_a_kill_at_each_write_leaves_a_whole_checkpoint(tmp_path):
    saved(tmp_path)
    seen = subprocess.check_output([sys.executable, "-c", KILLED_WRITER, tmp_path], text=True).splitlines()
    old = seen.count("3 2.0")
    assert old > 15 and seen[old:] and set(seen[old:]) == {"3000 0.0"}
    assert len(list(tmp_path.iterdir())) == 2  # the checkpoint and the lock


def test_a_step_stands_if_its_checkpoint_fails_and_the_next_waits_for_one(tmp_path, caplog):
    with counter({"n": 0}, checkpoints=sp.Checkpoints(tmp_path / "run", every=2)) as job:
        job.step(1)
        shutil.rmtree(tmp_path / "run")
        assert job.step(1) == 1 and "tries again" in caplog.text
        with pytest.raises(sp.SparcelError, match="No such file"):
            job.step(1)
        assert job.steps == int(job.state["n"]) == 2
        (tmp_path / "run").mkdir()
        job.step(1)
        assert job.steps == 3 and sp.read_checkpoint(tmp_path / "run")["n"] == 2


def test_no_whole_table_passes_through_the_driver(tmp_path, monkeypatch):
    monkeypatch.setattr("sparcel.cluster.variables.BLOCK_BYTES", 1 << 18)
    rows, batch = 1_000_000, faults.examples(8)
    with trainer(sp.Cluster.inline(2), rows=rows) as job:
        job.step(batch)
        job.save(tmp_path), job.restore(tmp_path), job.step(batch)  # all is compiled now
        with allocations() as allocated:  # which sees neither the devices' own tables nor the file, as both are mapped
            job.save(tmp_path), job.restore(tmp_path), job.step(batch)
    assert allocated.peak < rows * 16 / 4
