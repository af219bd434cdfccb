"""A process that is forked from the driver."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading
import sparcel as sp
from sparcel.cluster import forks

forks.LEAVING_SECONDS = 0.1

def in_a_child(work):
    sys.stdout.flush()
    if not (child := os.fork()):
        signal.alarm(30)
        try:
            print(work())
        except sp.SparcelError as error:
            print("refused" if "forked" in str(error) else error)
        sys.exit()  # through the parent's `with` blocks and exit handlers
    os.waitpid(child, 0)

def counter(**options):
    return sp.Job(lambda total, x: (total + x, total), 0, **options)

def on_its_own():
    with counter(devices=cluster) as own:
        result = own.step(1)
    cluster.close()
    return result

checkpoints = sp.Checkpoints(sys.argv[2], every=1)
with getattr(sp.Cluster, sys.argv[1])(2) as cluster, counter(devices=cluster, checkpoints=checkpoints) as job:
    in_a_child(lambda: int(job.state))  # which no device holds yet
    job.step(2)
    holder = threading.Thread(target=job._engine.lock.acquire)
    for work in (on_its_own, lambda: job.step(100), lambda: int(job.state), lambda: job.restore(sys.argv[2])):
        in_a_child(work)
    try:
        counter(checkpoints=checkpoints)
    except sp.SparcelError:
        print("locked")
    print(job.step(3), int(sp.read_checkpoint(sys.argv[2])["state"]))
    holder.start(), holder.join()
    in_a_child(lambda: job.step(100))
"""


TAKEN_OVER = """
import os, sys
import sparcel as sp

job = sp.Job(lambda total, x: (total + x, total), 0, checkpoints=sp.Checkpoints(sys.argv[1], every=1))
plain = sp.Job(lambda total, x: (total + x, total), 0)
job.step(2), plain.step(7)
if not os.fork():
    plain.restore(sys.argv[1])
    print(plain.step(1), flush=True)
    os._exit(0)
os.wait()
if os.fork():
    os._exit(0)
print(job.step(3), job.step(1))
"""


DAEMON = """
import os, sys, time
import sparcel as sp

job = sp.Job(lambda total, x: (total + x, total), 0, devices=2, checkpoints=sp.Checkpoints(sys.argv[1], every=1))
job.step(2)
parent = os.getpid()
if os.fork():
    sys.exit() if sys.argv[2] == "exit" else os._exit(0)
if sys.argv[2] == "helper":
    while os.getppid() == parent:
        time.sleep(0.05)
    if not os.fork():
        sys.exit()
    os.wait()
print(job.step(3), job.step(1))
"""


@pytest.mark.parametrize("way", ["exit", "helper"])
def test_a_daemon_outlasts_its_parents_clean_up_and_its_own_children(way, tmp_path):
    done = subprocess.run([sys.executable, "-c", DAEMON, tmp_path, way], text=True, capture_output=True, timeout=200)
    assert done.stdout.split() == ["2", "5"], done.stderr
    assert way == "exit" or "was lost" not in done.stderr


LOAN = """
import os
from sparcel.runtime.shared_memory import BlockReader, BlockWriter

writer, reader = BlockWriter(), BlockReader()
place, _, descriptor = writer.take(100)
reader.attach(descriptor)
loan = reader.borrow(*place)
if not os.fork():
    del loan
    os._exit(0)
os.wait()
assert writer.take(100)[0] != place
del loan
assert writer.take(100)[0] == place
"""


def test_a_child_frees_no_block_that_its_parent_reads():
    subprocess.run([sys.executable, "-c", LOAN], check=True, timeout=200)


def test_a_child_may_restore_into_threads_of_its_own_and_take_over_from_a_dead_parent(tmp_path):
    done = subprocess.run([sys.executable, "-c", TAKEN_OVER, tmp_path], text=True, capture_output=True, timeout=200)
    assert done.stdout.split() == ["2", "2", "5"], done.stderr


@pytest.mark.parametrize("kind", ["inline", "local"])
def test_a_child_is_refused_its_parents_devices_and_leaves_them_running(kind, tmp_path):
    done = subprocess.run([sys.executable, "-c", SCRIPT, kind, tmp_path], text=True, capture_output=True, timeout=200)
    assert done.stdout.split() == ["0", "0", *["refused"] * 3, "locked", "2", "5", "refused"], done.stderr
    assert "was lost" not in done.stderr
