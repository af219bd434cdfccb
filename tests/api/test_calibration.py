"""Calibration, with a simulated machine in place of the clock."""

from contextlib import closing
from dataclasses import astuple, replace

import numpy as np
import pytest

import sparcel as sp
from sparcel.calibration import Probing
from sparcel.partition.devices import Host, Link

HOST = Host(None, 3e10, 6e9, 1.5e10, 2e-8, 1e-7, 3e-9, 4e-6)


@pytest.fixture(scope="module")
def probing():
    with sp.Cluster.inline(2) as cluster, closing(Probing(cluster)) as probing:
        assert len(probing.measure(0)) == len(probing.probes)
        yield probing


def simulated(probing):
    hosts = {probing.hardware.devices[0].host: replace(HOST, cores=probing.hardware.host(0).cores)}
    machine = replace(probing.hardware, hosts=hosts, within_host=Link(4e-5, 5e9, 4e-5), driver_seconds=2e-4)
    return [replace(plan._forecast, hardware=machine).simulation.seconds for plan in probing.plans.values()]


def test_the_probes_give_back_the_rates_of_the_machine_that_they_ran_on(probing):
    found = probing.fitted([simulated(probing)])
    assert astuple(found.host(0))[1:] == pytest.approx(astuple(HOST)[1:], rel=0.2)
    assert found.within_host.bandwidth == pytest.approx(5e9, rel=0.2)


def test_probing_leaves_its_tables_as_they_were_so_that_none_decays_to_subnormal_numbers(probing):
    table = probing._job.state["cpu:0"]["small_table"][0]
    before = np.array(table)
    probing.measure(0)
    np.testing.assert_allclose(np.array(table), before, atol=1e-9)
