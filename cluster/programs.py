"""Planning computations for a job's devices, and keeping the plans loaded there."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from glob import escape
from itertools import count
from typing import Any

import numpy as np

from sparcel.cluster.checkpoint_file import Choices
from sparcel.cluster.dispatcher import Dispatcher
from sparcel.cluster.variables import Variables
from sparcel.graph.codec import encode_graph, pack
from sparcel.graph.errors import PlacementError, warn
from sparcel.graph.feeds import fed_part
from sparcel.graph.ir import Graph, Node, every_node
from sparcel.graph.recorder import PerStep
from sparcel.partition.plan import Plan, following, homes_in, leaves_room, most_entries
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Home, Inherited, Strategy

_FEWEST_KEPT = 32
_ROOM_PROGRAMS, _ROOM_NODES, _ROOM_CONSTANT_BYTES = 512, 250_000, 32 << 20  # each alone would fill the room for more


@dataclass(frozen=True, eq=False)
class Computation:
    """A one-device graph, the inputs that Python computes from the step, and what to make of its outputs."""

    graph: Graph
    per_step: Mapping[str, PerStep] = field(default_factory=dict)
    finish: Callable[[list[np.ndarray]], Any] = list
    is_step: bool = True  # whether running it counts as a step
    paired: Sequence[set[str]] = ()  # lengths that are better fed as one, if they are equal

    @cached_property
    def counters(self) -> set[str]:
        """The variables that those inputs follow. It adds one to each."""
        return {counter.name for _, counter in self.per_step.values() if counter}


@dataclass(frozen=True, eq=False)
class Loaded:
    """A plan whose subgraphs are on their devices."""

    number: int
    plan: Plan
    inputs: Mapping[int, Sequence[Node]]  # for each device with work to do
    outputs: Sequence[tuple[int, int]]  # each output's device, and its place in that device's answer
    updates: bool
    spares_a_core: bool  # the driver then waits awake, or Linux would wake it on a device's core
    share: float  # of the room for programs
    most_entries: dict[str, float]  # of each ragged feed, until one has had more


class Programs:
    def __init__(self, dispatcher: Dispatcher, variables: Variables, strategy: Strategy) -> None:
        self.dispatcher, self.variables, self.strategy = dispatcher, variables, strategy
        self.loaded: OrderedDict[Computation, Loaded] = OrderedDict()
        self.inherited = Choices()  # from before the variables lost their homes
        self._numbers, self._has_warned = count(), False
        self._first: Plan | None = None  # which gave the variables their homes
        self._before: tuple[list[int | None], dict[str, Home], dict[Computation, Plan], bool] | None = None

    def load(self, computation: Computation) -> Loaded:
        self.dispatcher.check()
        if computation in self.loaded:
            self.loaded.move_to_end(computation)
            return self.loaded[computation]
        # Homes that were chosen only for reading need not bind training, nor a read that they would rule out.
        moving = bool(computation.graph.updates) and self.variables.can_move()
        try:
            plan = self._plan(computation.graph, moving)
        except PlacementError:
            if moving or not (self.variables.can_move() and self.variables.homes()):
                raise
            plan = self._plan(computation.graph, moving := True)
        if moving:
            self._first = plan
            while self.loaded:
                self._unload_oldest()
            self.variables.unsettle()
        elif self._first and plan.graph.updates:
            plan = following(plan, self._first)
        return self._install(computation, plan)

    @property
    def kept(self) -> int:
        return max(_FEWEST_KEPT, len(self.loaded))

    def submit(self, loaded: Loaded, feeds: Mapping[str, np.ndarray], timed: bool = False) -> int:
        if outgrown := [name for name, most in loaded.most_entries.items() if len(feeds[name]) > most]:
            loaded.most_entries.clear()
            warn(
                f"{outgrown[0]!r} has {len(feeds[outgrown[0]]):,} entries, far more than in the batch that was planned "
                "for, so a device may go over its memory. Start with one of the longest batches, or shuffle the data"
            )
        header = (loaded.number, loaded.updates, timed)
        work = {device: (header, [fed_part(node, feeds) for node in nodes]) for device, nodes in loaded.inputs.items()}
        return self.dispatcher.submit("run", work)

    def reset(self, sources: Mapping[str, Any]) -> None:
        """Give every variable a new value, and no home. It waits for no device, so it cannot stop halfway."""
        self.dispatcher.cancel()
        for device in range(len(self.dispatcher.names)):
            self.dispatcher.tell(device, ("clear",))
        self.variables.reset(sources)
        self.loaded.clear()
        self._before = None

    def restart(self, sources: Mapping[str, Any]) -> None:
        """New devices, holding these values. If they are like the old, so are the plans, and thus the bits."""
        # What is to be put back is noted first, and stays noted if the new devices are lost as well.
        if self._before is None:
            self.inherited = self.choices()
            plans = {computation: loaded.plan for computation, loaded in self.loaded.items()}
            self._before = (_capacities(self.dispatcher), self.variables.homes(), plans, self.variables.can_move())
        capacities, homes, plans, movable = self._before
        self.dispatcher.restart()
        self.variables.reset(sources)
        self.loaded.clear()
        if _capacities(self.dispatcher) == capacities:
            self.variables.settle(homes, plans.values())
            for computation, plan in plans.items():
                self._install(computation, plan)
            if not movable:
                self.variables.fix()
        self._before = None

    def choices(self) -> Choices:
        """What training has settled on."""
        setting = f"{len(self.dispatcher.names)} {self.strategy}"
        if self.variables.can_move():
            return self.inherited if self.inherited.setting == setting else Choices()
        homes = self.variables.homes()
        copies = [len(home.devices) for home in homes.values() if home.layout == "mirrored"]
        return Choices(setting, {name: home.layout for name, home in homes.items()}, max(copies, default=0))

    def _plan(self, graph: Graph, moving: bool) -> Plan:
        hardware = self.dispatcher.crew.hardware
        # A resumed job may begin at a short batch, and must still round as the unbroken one does.
        if moving and (chosen := self.choices()).layouts:
            patterns = {escape(name): layout for name, layout in chosen.layouts.items()}
            replicas = self.strategy.replicas or chosen.replicas or None
            inherited = replace(Inherited(**vars(self.strategy)), layouts=patterns, replicas=replicas)
            with suppress(PlacementError):
                return make_plan(graph, hardware, inherited, {})
        return make_plan(graph, hardware, self.strategy, {} if moving else self.variables.homes())

    def _make_room(self, share: float) -> None:
        """Batches that are padded to their longest example come in many shapes. No plan counts the others' memory."""
        room = 0 if any(_capacities(self.dispatcher)) else 1 - share
        while len(self.loaded) >= _FEWEST_KEPT and sum(loaded.share for loaded in self.loaded.values()) > room:
            self._unload_oldest()
            if not self._has_warned and 2 * sum(each.is_step for each in self.loaded) > len(self.loaded):
                self._has_warned = True
                warn(
                    f"only {len(self.loaded) + 1} plans are kept, one for each function and batch shape, so a shape "
                    "that comes back may be planned again. That is slow; pad batches to fewer shapes"
                )

    def _unload_oldest(self) -> None:
        _, old = self.loaded.popitem(last=False)
        for device in old.inputs:
            self.dispatcher.tell(device, ("unload", old.number))

    def _install(self, computation: Computation, plan: Plan) -> Loaded:
        self._make_room(share := _share(computation, plan))
        plans = [plan, *(loaded.plan for loaded in self.loaded.values())]
        for device in range(len(self.dispatcher.names)):
            self.dispatcher.tell(device, ("room", all(leaves_room(each, device) for each in plans)))
        self.variables.settle(homes_in(plan), [plan])
        number, busy = next(self._numbers), {k: graph for k, graph in enumerate(plan.subgraphs.values()) if graph.nodes}
        for device, graph in busy.items():
            self.dispatcher.tell(device, ("load", number), [np.frombuffer(pack(encode_graph(graph)), np.uint8)])
        inputs = {device: [value.node for value in graph.inputs] for device, graph in busy.items()}
        sources = [self.dispatcher.names.index(plan.placement[value.node.name]) for value in plan.graph.outputs]
        places = {device: count() for device in busy}
        outputs = [(device, next(places[device])) for device in sources]
        spare = self.dispatcher.crew.hardware.spares_a_core(busy)
        loaded = Loaded(number, plan, inputs, outputs, bool(plan.graph.updates), spare, share, most_entries(plan))
        with self.dispatcher.shield:
            self.loaded[computation] = loaded
            if plan.graph.updates:
                self.variables.fix()
        return loaded


def _share(computation: Computation, plan: Plan) -> float:
    traced, planned = every_node(computation.graph), every_node(plan.graph)
    constants = max(sum(n.attrs["value"].nbytes for n in nodes if n.op == "Const") for nodes in (traced, planned))
    return 1 / _ROOM_PROGRAMS + len(planned) / _ROOM_NODES + constants / _ROOM_CONSTANT_BYTES


def _capacities(dispatcher: Dispatcher) -> list[int | None]:
    return [device.memory for device in dispatcher.crew.hardware.devices]
