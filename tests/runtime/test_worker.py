"""A device's side of the protocol, driven by hand."""

import queue
from types import SimpleNamespace

import numpy as np
import pytest

from sparcel.graph.codec import encode_graph, pack
from sparcel.graph.errors import DeviceLostError
from sparcel.graph.ir import Graph
from sparcel.runtime import worker
from sparcel.runtime.mailbox import CUT, DRIVER, ThreadMailbox


@pytest.fixture
def serve(monkeypatch):
    """Runs one step, during which `messages` arrive. Gives what the step did, and what the driver was sent."""

    def run_step(messages, step=lambda device: None):
        queues, done = [queue.SimpleQueue(), queue.SimpleQueue()], []
        driver = ThreadMailbox(DRIVER, queues)

        def run(feeds, state):
            for message in [*messages, ("stop",)]:
                driver.send(0, message)
            step(device)
            done.append("computed")
            return [], lambda: done.append("committed")

        monkeypatch.setitem(worker.COMPILERS, "cpu", lambda graph, peers: SimpleNamespace(run=run))
        device = worker.Worker(0, ThreadMailbox(0, queues))
        driver.send(0, ("load", 0), [np.frombuffer(pack(encode_graph(Graph())), np.uint8)])
        driver.send(0, ("run", 1, 0, True, False))
        device.serve()
        return done, [header for header, _ in driver.poll(0)]

    return run_step


def test_a_commit_counts_though_a_cancel_comes_with_it(serve):
    assert serve([("commit", 1), ("cancel", 2)]) == (["computed", "committed"], [(1, 0, None)])


def test_a_cancelled_step_is_not_committed(serve):
    assert serve([("cancel", 1)])[0] == ["computed"]


@pytest.mark.parametrize("step", [lambda device: device.wait(0), lambda device: device.receive(1, 0)])
def test_a_cancel_ends_a_step_at_its_next_wait(serve, step):
    assert serve([("values", 1, 7), ("cancel", 1)], step) == ([], [])


def test_a_cut_link_is_passed_on_unless_it_is_the_drivers(serve):
    assert serve([(CUT, 3, "silence")])[1][-1] == (CUT, 3, "silence, as seen from device 0")
    with pytest.raises(DeviceLostError, match="link to the driver"):
        serve([(CUT, DRIVER, "silence")])
