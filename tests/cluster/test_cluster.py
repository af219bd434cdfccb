"""Making clusters, short of starting them."""

import pytest

import sparcel as sp
from sparcel.cluster.cluster import as_cluster


def test_local_devices_share_the_cores(monkeypatch):
    monkeypatch.setattr("sparcel.cluster.cluster.cores", lambda: 8)
    assert [sp.Cluster.local(n).devices[0].threads for n in (1, 3, 16)] == [8, 2, 1]
    assert [device.threads for device in sp.Cluster.local(2, threads=3).devices] == [3, 3]
    assert [device.host[-1] for device in sp.Cluster.local(5, hosts=2).devices] == list("00011")


@pytest.mark.parametrize(
    "options",
    [
        {"hosts": 3},
        {"threads": 0},
        {"timeout": 0},
        {"timeout": "9"},
        {"timeout": float("nan")},
        {"ports": (9, 8)},
        {"ports": 80},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(sp.PlacementError, match=next(iter(options))):
        sp.Cluster.local(2, **options)


def test_a_count_means_the_ray_that_the_environment_names(monkeypatch):
    for address, kind in (("", "local"), ("local", "local"), ("127.0.0.1:1", "connect")):
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert as_cluster(2)._kind == kind  # and nothing has been contacted


def test_a_described_cluster_plans_and_runs_nothing(tmp_path):
    (tmp_path / "c.toml").write_text("version = 1\n[[hosts]]\ndevices = 2\n[[hosts]]\ndevices = 2\n")
    cluster = sp.Cluster.from_file(tmp_path / "c.toml")
    assert len(sp.plan(sp.trace(lambda x: x + 1, 1.0), cluster).subgraphs) == 4
    with pytest.raises(sp.PlacementError, match="for planning only"):
        sp.Job(lambda s, x: (s, x), 0.0, devices=cluster)
