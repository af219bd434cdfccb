import os
import signal
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from threadpoolctl import threadpool_limits

import sparcel as sp


@pytest.fixture(scope="session", autouse=True)
def one_blas_thread():
    """Tests run side by side, and BLAS threads that share a core spin while they wait for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    folder = Path(os.environ.get("SPARCEL_DATA", "/nonexistent"))
    if not folder.is_dir():
        pytest.skip("SPARCEL_DATA does not name the folder of public data")
    return folder.resolve()


@pytest.fixture(scope="session")
def actors():
    """Two real Ray actors for each job. One Ray serves all tests, because starting one takes seconds."""
    with sp.Cluster.local(2) as cluster:
        yield cluster


@pytest.fixture
def interrupt_after():
    """A context in which this process gets a Ctrl-C after some seconds."""

    @contextmanager
    def interrupting(seconds):
        timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    return interrupting


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell starts a background job with Ctrl-C ignored, and some tests press it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
