"""Running on a Ray that the user started. benchmarks/hosts.py does so across three hosts."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import sparcel as sp
from sparcel.cluster import private_ray


def test_jobs_reserve_room_side_by_side_and_leave_the_ray_running():
    home, script = private_ray.private_folder(), Path(__file__).with_name("joined_ray_user.py")
    with subprocess.Popen([sys.executable, script], env=private_ray.environment(home), start_new_session=True) as user:
        try:
            assert user.wait() == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(user.pid, signal.SIGKILL)
            shutil.rmtree(home, ignore_errors=True)


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "http://127.0.0.1:8265", "127.0.0.1:port", 5])
def test_an_address_that_is_no_head_is_refused(address):
    with pytest.raises(sp.PlacementError, match="host:port"):
        sp.Cluster.connect(address, 2)


def test_a_port_where_nothing_listens_is_refused():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(sp.PlacementError, match="no Ray answers"):
            sp.Cluster.connect(f"127.0.0.1:{silent.getsockname()[1]}", 2)
