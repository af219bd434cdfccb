"""The Ray behind `Cluster.local` keeps to itself, and leaves nothing behind."""

import ipaddress
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import faults
import psutil
import pytest

import sparcel as sp
from sparcel.cluster import private_ray

DRIVER = """
import os, signal, sys
import faults, sparcel as sp

def surroundings():
    return dict(os.environ), os.getcwd(), [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)]

before = surroundings()
with sp.Cluster.local(2, hosts=2) as cluster, faults.trainer(cluster) as trainer:
    print(faults.train(trainer)[-1], cluster.devices[1].pid, flush=True)
    sys.stdin.readline()
assert surroundings() == before and "ray" not in sys.modules
"""


@pytest.fixture
def scratch():
    """Short enough for Ray's sockets."""
    folder = Path(tempfile.mkdtemp(dir="/tmp"))
    yield folder
    shutil.rmtree(folder)


def running(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_it_is_quiet_stays_on_loopback_and_leaves_nothing(scratch, tmp_path, ending):
    paths = os.pathsep.join([str(Path(faults.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    cache = str(private_ray.cache_folder() or tmp_path)
    settings = {"TMPDIR": str(scratch), "HOME": str(scratch), "PYTHONPATH": paths, "SPARCEL_CACHE": cache}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER], env=os.environ | settings, text=True, **pipes) as driver:
        loss, actor = driver.stdout.readline().split() or pytest.fail(driver.stderr.read())
        family, addresses, mapped = psutil.Process(driver.pid).children(recursive=True), set(), set()
        for process in [psutil.Process(driver.pid), *family]:
            with suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
                mapped |= {area.path for area in process.memory_maps() if area.path.startswith("/dev/shm/")}
        assert int(actor) in [process.pid for process in family] and list(scratch.iterdir())
        if ending == "killed":
            os.kill(int(actor), signal.SIGSTOP)  # so it cannot leave of its own accord
            driver.kill()
        assert driver.communicate("\n") == ("", "") and (ending == "killed" or driver.returncode == 0)
    deadline = time.monotonic() + 60
    while (left := running(family)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left and not list(scratch.iterdir()) and not any(map(os.path.exists, mapped))
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    with faults.trainer() as one:
        assert float(loss) == pytest.approx(faults.train(one)[-1], rel=1e-5)


def test_its_home_keeps_ray_from_asking_which_cloud_it_is_on(tmp_path, monkeypatch):
    """Read through Ray's own gate, with the probe replaced, so that nothing is sent."""
    from ray._common.usage import usage_lib

    def probe():
        raise PermissionError

    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", probe)
    with pytest.raises(PermissionError):
        usage_lib.get_cluster_config_to_report(str(tmp_path / "ray_bootstrap_config.yaml"))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    environment = private_ray.environment(tmp_path)
    monkeypatch.setenv("HOME", environment["HOME"])
    usage_lib.get_cluster_config_to_report(os.path.expanduser("~/ray_bootstrap_config.yaml"))
    head = Path(usage_lib.__file__).parents[2] / "dashboard/modules/usage_stats/usage_stats_head.py"
    assert 'expanduser("~/ray_bootstrap_config.yaml")' in head.read_text() and "RAY_ADDRESS" not in environment


def test_jobs_on_one_cluster_have_their_own_actors(actors):
    with sp.Job(lambda s, x: (s + x, s), 0, devices=actors) as first:
        pids = {device.pid for device in actors.devices}
        with sp.Job(lambda s, x: (s - x, s), 0, devices=actors) as second:
            assert len(pids | {device.pid for device in actors.devices}) == 4
            assert list(zip(first.run([1, 2, 3]), second.run([1, 2, 3]), strict=True)) == [(0, 0), (1, -1), (3, -3)]
    assert [device.pid for device in actors.devices] == [None, None]


def test_a_folder_that_shadows_the_standard_library_stays_off_the_devices_path(tmp_path, monkeypatch):
    monkeypatch.setattr(private_ray, "__file__", str(tmp_path / "sparcel" / "cluster" / "private_ray.py"))
    monkeypatch.syspath_prepend(tmp_path)
    assert private_ray.environment(tmp_path)["PYTHONPATH"].startswith(str(tmp_path))
    (tmp_path / "email.py").touch()
    assert str(tmp_path) not in private_ray.environment(tmp_path).get("PYTHONPATH", "")


def test_the_devices_run_the_copy_of_sparcel_that_the_script_found(tmp_path):
    copy = Path(shutil.copytree(Path(sp.__file__).parent, tmp_path / "vendored" / "sparcel"))
    with open(copy / "runtime" / "process.py", "a") as file:
        file.write(f"\nimport os\nopen(f'{tmp_path}/{{os.getpid()}}', 'w').close()\n")
    script = (
        "import sys; sys.path.insert(0, 'vendored'); import sparcel as sp\n"
        "with sp.Cluster.local(1) as c, sp.Job(None, 0, devices=c): print(c.devices[0].pid)"
    )
    pid = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True, timeout=200)
    assert (tmp_path / pid.strip()).exists()
