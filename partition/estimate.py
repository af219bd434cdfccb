"""What a step should cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sparcel.graph.ir import Graph
from sparcel.partition.costs import Costs
from sparcel.partition.devices import Hardware
from sparcel.partition.footprint import Footprint, Item, footprint
from sparcel.partition.simulator import Simulation, simulate


@dataclass(frozen=True)
class Estimate:
    """`memory` is each device's peak in bytes; `bytes_sent` is the sum over all devices, for one step."""

    step_seconds: float
    memory: Mapping[str, int]
    bytes_sent: int


@dataclass(frozen=True)
class Forecast:
    """Each part is worked out when it is first asked for, because running a plan needs neither."""

    subgraphs: Sequence[Graph]
    resident: Sequence[Sequence[Item]]
    hardware: Hardware
    overlapped: bool

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.subgraphs)

    @cached_property
    def simulation(self) -> Simulation:
        return simulate(self.subgraphs, self.costs, self.hardware, self.overlapped)

    @cached_property
    def footprints(self) -> Sequence[Footprint]:
        return [footprint(graph, self.costs, held) for graph, held in zip(self.subgraphs, self.resident, strict=True)]


@dataclass(frozen=True)
class SavedForecast:
    """What a plan file keeps of a forecast."""

    simulation: Simulation
    footprints: Sequence[Footprint]
