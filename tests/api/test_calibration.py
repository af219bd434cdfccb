"""Calibration, with a simulated machine in place of the clock."""

from contextlib import closing
from dataclasses import astuple, replace

import pytest

import sparcel as sp
from sparcel.calibration import Probing
from sparcel.partition.devices import Host, Link


def test_the_probes_give_back_the_rates_of_the_machine_that_they_ran_on():
    with sp.Cluster.inline(2) as cluster, closing(Probing(cluster)) as probing:
        assert len(probing.measure(0)) == len(probing.probes)
    name = probing.hardware.devices[0].host
    host = Host(probing.hardware.host(0).cores, 3e10, 6e9, 1.5e10, 2e-8, 1e-7, 3e-9, 4e-6)
    machine = replace(probing.hardware, hosts={name: host}, within_host=Link(4e-5, 5e9, 4e-5), driver_seconds=2e-4)
    seconds = [replace(plan._forecast, hardware=machine).simulation.seconds for plan in probing.plans.values()]
    found = probing.fitted([seconds])
    assert astuple(found.hosts[name])[1:] == pytest.approx(astuple(host)[1:], rel=0.2)
    assert found.within_host.bandwidth == pytest.approx(5e9, rel=0.2)
