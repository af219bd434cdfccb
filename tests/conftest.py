import os
from pathlib import Path

import pytest

import sparcel as sp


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
