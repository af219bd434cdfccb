"""Rough costs of a candidate, from the one-device graph alone. They decide which few are worth building."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from sparcel.graph.ir import Graph, Node, Value
from sparcel.graph.ops.update import merged_for, operands
from sparcel.partition.costs import Costs, applying, moving, reaching, row_bytes
from sparcel.partition.devices import Hardware
from sparcel.partition.distribution import Distribution, Partial
from sparcel.partition.families import Family
from sparcel.partition.pooling import Pool, Pools
from sparcel.partition.propagation import grid_for, propagate
from sparcel.partition.simulator import cold_start, driver_slowdown
from sparcel.partition.sizes import distinct
from sparcel.partition.strategy import Candidate


@dataclass
class _Totals:
    """The seconds of all that is not a table's lookup or update, and what the duplicates exchange."""

    whole: float = 0
    per_piece: float = 0  # what each piece of the batch pays, however small
    by_batch: float = 0
    by_rows: float = 0
    arrays: float = 0
    reduced: float = 0  # bytes
    joined: float = 0
    unsplit_aside: float = 0


class Sketch:
    def __init__(self, graph: Graph, families: Sequence[Family], hardware: Hardware) -> None:
        self.graph, self.families, self.hardware = graph, families, hardware
        self.devices, self.host = len(hardware.devices), hardware.host(0)
        self.tables = [family for family in families if family.lookups]
        self._totals: dict[frozenset[str], _Totals] = {}

    @cached_property
    def costs(self) -> Costs:
        return Costs([self.graph])

    @cached_property
    def _pools(self) -> Pools:
        return Pools(self.graph, self.costs.sizes)

    @cached_property
    def _most_owners(self) -> float:
        """Tables that are whole take turns among the devices, but the busiest one sets the pace."""
        served = [1 + self.costs.sizes.looked_up(family.lookups) for family in self.tables]
        return sum(served) / max(served)

    @cached_property
    def _seconds(self) -> list[float]:
        return [self.costs.seconds(node, self.host, self.hardware.threads(0)) for node in self.graph.nodes]

    def data_seconds(self) -> float:
        """The part of a step on one device that grows with the data."""
        return sum(max(0, seconds - 4 * self.host.op_seconds) for seconds in self._seconds)

    @cached_property
    def movable(self) -> tuple[float, float]:
        """The seconds that nodes take beyond what a message would, and the part of that off the longest path."""
        return self._movable(set(self.graph.nodes))

    def unsplit_aside(self, candidate: Candidate) -> float:
        """That part, for the work on data that replicas cannot share, such as a sparse tensor's entries."""
        return self._totals_for(candidate.layouts).unsplit_aside

    def _movable(self, nodes: Set[Node]) -> tuple[float, float]:
        link, finish, total = self.hardware.link(0, min(1, self.devices - 1)), dict[Node, float](), 0.0
        for node, seconds in zip(self.graph.nodes, self._seconds, strict=True):
            mine = max(0.0, seconds - link.latency - 2 * link.overhead) * (node in nodes)
            finish[node] = mine + max([finish[value.node] for value in node.inputs], default=0.0)
            total += mine
        return total, total - max(finish.values(), default=0.0)

    def seconds(self, candidate: Candidate) -> float:
        replicas, totals = candidate.replicas, self._totals_for(candidate.layouts)
        waves, layouts = candidate.pieces / replicas, [candidate.layouts[f.nodes[0].name] for f in self.tables]
        active = candidate.devices if "rows" in layouts else replicas
        dense = totals.whole + totals.per_piece * waves + totals.by_batch / replicas
        if set(layouts) == {"single"} and (aside := totals.unsplit_aside):  # it goes with the tables
            dense -= min(aside, totals.whole) * (1 - 1 / min(candidate.devices, self._most_owners))
        if replicas > 1:
            passes = min(2, replicas - 1) * (1 if "mirrored" in candidate.layouts.values() else 1.5)
            dense += totals.arrays * (replicas - 1) * 3 * self.host.op_seconds + moving(3 * totals.reduced, self.host)
            dense += self._wire(totals.reduced * passes + totals.joined, replicas)
        sparse = totals.by_rows / candidate.devices + sum(
            self.table_seconds(family, layout, candidate) for family, layout in zip(self.tables, layouts, strict=True)
        )
        link, stages = self.hardware.link(0, active - 1), 1 + 2 * bool({"rows", "single"} & {*layouts})
        each = link.overhead + cold_start(self.host, dense + sparse)
        messages = stages * waves * (link.latency + (active - 1) * 2 * each) * (active > 1)
        driver = self.hardware.driver_seconds + 3 * active * link.overhead
        work = dense * self._crowding(replicas) + (sparse + messages) * self._crowding(active)
        slower = driver_slowdown(self.hardware, [work] * active)
        driver *= 1 + (slower - 1) / (self.host.cores or 1)  # the cores share that
        fed_far = self._fed * max(0, 1 - self._on_first_host / replicas)
        return driver + max(work, fed_far * self.hardware.cipher_seconds(0, replicas - 1))

    def table_seconds(self, family: Family, layout: str, candidate: Candidate) -> float:
        """What a table's lookups and updates add to each device's step."""
        host, sizes, table = self.host, self.costs.sizes, family.lookups[0].inputs[0]
        op, row, size = host.op_seconds, host.row_seconds, row_bytes(table)
        replicas, pieces, waves = candidate.replicas, candidate.pieces, candidate.pieces / candidate.replicas
        shards = candidate.devices if layout == "rows" else 1
        held = self.costs.held / (1 if layout == "mirrored" else candidate.devices)
        reach = 0.4 * row + reaching(family.rows * size / shards, held, host)
        owners = min(replicas, self._most_owners)
        seconds = 0.0
        for lookup in family.lookups:
            ids = sizes.count(lookup.inputs[1])
            if layout == "rows":
                served = distinct(ids / pieces, family.rows) * pieces / shards
                mine = waves * (8 + 2 * shards + 3 * replicas) * op + ids / replicas * 1.8 * row
                mine += served * (reach - 0.2 * row) + self._wire(served * size, shards)
            elif layout == "single" and replicas > 1:
                pooled = self._pooled(self._pools.after(lookup.outputs[0]), owners, replicas)
                mine = 2 * waves * op + (4 * pieces * op + ids * reach) / owners + pooled
            else:
                mine = 2 * waves * op + ids / replicas * reach
            seconds += mine * self.costs.sizes.rounds(lookup.region)
        for apply in family.applies:
            tables, _, pairs = operands(apply.inputs, apply.attrs["rule"])
            ids, draws = sum(map(sizes.count, pairs[0::2])), sizes.draws(pairs[0::2])
            dealt = distinct(draws / pieces, family.rows) * waves if pieces * shards > 1 else draws
            pool = self._pools.before(pairs[1::2], dealt * replicas * size) if layout == "single" else None
            arriving = ids if pool else dealt * replicas / shards
            targets = {"rows": shards, "mirrored": replicas}.get(layout, 1)
            merging = (3 + 3 * pieces) * op + arriving * 1.8 * row + applying(arriving, tables, host, held, shards)
            seconds += merging / (owners if layout == "single" else 1)
            if pool:
                seconds += self._pooled(pool, owners, replicas) * (replicas > 1)
            elif pieces * shards > 1:
                seconds += waves * (3 + 3 * targets) * op + ids / replicas * 1.8 * row
                seconds += self._wire(dealt * size * max(1, targets - 1 if shards == 1 else 1), max(shards, replicas))
        return seconds

    def _pooled(self, pool: Pool, owners: float, replicas: int) -> float:
        """Sending a pool's bytes, and doing its work on as many devices as hold tables instead of on the replicas."""
        work = sum(self.costs.seconds(node, self.host) for node in pool.nodes)
        return (self._wire(pool.nbytes, replicas) + work) / owners - work / replicas

    def family_bytes(self, family: Family, layout: str, candidate: Candidate) -> float:
        """On a device that holds some of it. A dense update keeps its results, or its gradient, until the commit."""
        new = [self.graph.updates[n.name] for n in family.nodes if n.name in self.graph.updates and not family.applies]
        nbytes = self.costs.sizes.nbytes
        waiting = sum(nbytes(v) for v in new if v not in self.costs.unwritten) or max(map(nbytes, new), default=0)
        return (family.nbytes + waiting) / (candidate.devices if layout == "rows" else 1)

    def least_bytes(self, candidate: Candidate) -> float:
        """What the fullest device holds at least."""
        sizes: dict[str, list[float]] = {"single": [0], "mirrored": [], "rows": []}
        for family in self.families:
            layout = candidate.layouts[family.nodes[0].name]
            sizes[layout].append(self.family_bytes(family, layout, candidate))
        single, mirrored = sizes["single"], sizes["mirrored"]
        spread = (sum(single) + sum(mirrored) * candidate.replicas) / self.devices
        return sum(sizes["rows"]) + max(spread, *single, *mirrored)

    def _wire(self, nbytes: float, devices: int) -> float:
        """Sending that many bytes, while the others among the first `devices` do too."""
        hardware = self.hardware
        neighbours = min(devices, self._on_first_host)
        far = neighbours / hardware.between_hosts.bandwidth + 2 * hardware.cipher_seconds(0, devices - 1)
        return nbytes * (1 / hardware.within_host.bandwidth + far * (1 - neighbours / devices))

    @cached_property
    def _fed(self) -> int:
        return sum(map(self.costs.sizes.nbytes, self.graph.inputs))

    @cached_property
    def _on_first_host(self) -> int:
        return sum(device.host == self.hardware.devices[0].host for device in self.hardware.devices)

    def _crowding(self, active: int) -> float:
        threads = min(active, self._on_first_host) * self.hardware.threads(0)
        return max(1, threads / (self.host.cores or threads))

    def _totals_for(self, layouts: Mapping[str, str]) -> _Totals:
        """A layout changes how other nodes run only where they read the whole variable."""
        whole = (node.name for family in self.families if family.read_whole for node in family.nodes)
        by_rows = frozenset(name for name in whole if layouts[name] == "rows")
        if by_rows not in self._totals:
            simple = {name: "rows" if name in by_rows else "single" for name in layouts}
            self._totals[by_rows] = self._add_up(Candidate(2, 2, 2, simple))
        return self._totals[by_rows]

    def _dealing(self, node: Node) -> float:
        """What a Gather or a Scatter adds if its array lies by rows."""
        sizes, rows = self.costs.sizes, (*node.inputs, *node.outputs)[2]
        return sizes.count(node.inputs[1]) * 1.8 * self.host.row_seconds + moving(sizes.nbytes(rows), self.host)

    def _add_up(self, candidate: Candidate) -> _Totals:
        grid, totals = grid_for(self.graph, candidate), _Totals()
        signatures, lying = propagate(self.graph, grid), dict[Value, Distribution]()
        counted = {node for family in self.tables for node in (*family.lookups, *family.applies)}
        counted.update(merged_for(self.graph))
        unsplit = set[Node]()  # they run whole, on what was fed or picked whole
        for node, seconds in zip(self.graph.nodes, self._seconds, strict=True):
            signature, rounds = signatures[node], self.costs.sizes.rounds(node.region)
            lying.update(zip(node.outputs, signature.outputs, strict=True))
            is_source = node.op in ("Input", "Repeat") and node.outputs[0].shape
            if not signature.lanes and (is_source or any(value.node in unsplit for value in node.inputs)):
                unsplit.add(node)
            if node in counted:
                continue
            if signature.expansion in ("lookup", "scatter"):  # the ids are dealt out where they lie
                dealing, is_split = self._dealing(node) * rounds, bool(signature.inputs[1])
                totals.by_batch += dealing * is_split
                totals.whole += dealing * (not is_split)
            if signature.lanes is grid.pieces:
                fixed = min(seconds, 2 * self.host.op_seconds * rounds)
                totals.per_piece, totals.by_batch = totals.per_piece + fixed, totals.by_batch + seconds - fixed
            elif signature.lanes:
                totals.by_rows += seconds
            else:
                totals.whole += seconds
            for value, wanted in zip(node.inputs, signature.inputs, strict=False):
                if (lies := lying[value]) and not wanted:
                    nbytes, lying[value] = self.costs.sizes.nbytes(value) * rounds, None
                    totals.arrays += rounds
                    totals.reduced += nbytes * isinstance(lies, Partial)
                    totals.joined += nbytes * (not isinstance(lies, Partial))
        totals.unsplit_aside = self._movable(unsplit)[1] if unsplit else 0
        return totals
