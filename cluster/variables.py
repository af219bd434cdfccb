"""The job's state as the driver sees it: each variable's type, first value and home."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, starmap
from typing import Any

import numpy as np

from sparcel.cluster.checkpoint_file import CheckpointFile
from sparcel.cluster.dispatcher import Dispatcher, Work
from sparcel.graph.codec import encode_attr
from sparcel.graph.errors import FormatError, warn
from sparcel.graph.initializers import Initializer, row_blocks
from sparcel.graph.memory import tables_of_slots
from sparcel.graph.types import Shape, type_of
from sparcel.partition.plan import Plan
from sparcel.partition.strategy import Home

BLOCK_BYTES = 2 << 20  # bulk data moves in blocks, so that no process holds a second table
LARGE_PIECE = 256 << 20  # bytes; a smaller one gains little beside its slots, and is slower to read there
_SHORT_ROW = 512  # bytes; a longer one is slower beside its slots
_BLOCKS_AHEAD = 2
_SHOWN = 8


@dataclass(eq=False)
class Variable:
    """Until the first update, `source` and the `edits` to it are its value, and it can still move.

    `source[ids]` gives rows, and so does `first`, the value that the job was given. A scalar counts as one row.
    """

    shape: Shape
    dtype: np.dtype
    source: Any
    first: Any
    edits: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    home: Home | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def is_computed(self) -> bool:
        """Whether its devices can make its rows. A file is read by the driver, since their hosts may not have it."""
        return isinstance(self.source, Initializer) and self.source.kind != "file"

    def blocks(self, count: int | None = None) -> Iterator[slice]:
        return row_blocks(self.rows if count is None else count, self.row_bytes, BLOCK_BYTES)


@dataclass(frozen=True)
class _Saved:
    """A variable's rows in a checkpoint. Those that it has gained since come from `rest`."""

    file: CheckpointFile
    name: str
    rest: Any

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        if self.rest is None:
            return self.file.rows(self.name, ids)
        shape, dtype = self.file.types[self.name]
        rows, saved = np.empty((len(ids), *shape[1:]), dtype), ids < shape[0]
        rows[saved], rows[~saved] = self.file.rows(self.name, ids[saved]), self.rest[ids[~saved]]
        return rows


def first_sources(initial: Mapping[str, np.ndarray | Initializer]) -> dict[str, Any]:
    return {name: value if isinstance(value, Initializer) else np.atleast_1d(value) for name, value in initial.items()}


class Variables:
    """The `optional` ones have their first values after a checkpoint that lacks them."""

    def __init__(
        self, dispatcher: Dispatcher, initial: Mapping[str, np.ndarray | Initializer], optional: Iterable[str]
    ) -> None:
        self._dispatcher, self._optional = dispatcher, first_sources({name: initial[name] for name in optional})
        self.all = {
            name: Variable(initial[name].shape, initial[name].dtype, source, source)
            for name, source in first_sources(initial).items()
        }

    def sources_in(self, file: CheckpointFile, grow: bool = False) -> dict[str, Any]:
        """Each variable's saved value, or a FormatError that says how the checkpoint differs from the model."""
        differences = [f"it has {name!r}, which the model lacks" for name in file.types if name not in self.all]
        sources = dict(self._optional)
        for name, variable in self.all.items():
            saved, wanted = file.types.get(name), type_of(variable)
            if saved is None:
                if name not in sources:
                    differences.append(f"it lacks {name!r}")
                continue
            same_rows = (saved.dtype, len(saved.shape), saved.shape[1:]) == (
                wanted.dtype,
                len(wanted.shape),
                wanted.shape[1:],
            )
            grown = same_rows and saved.shape < wanted.shape
            if saved != wanted and not (grown and grow and variable.first is not None):
                way = "; restore it with grow=True" + (" before the first step" if variable.first is None else "")
                differences.append(f"{name!r} is {saved} in it and {wanted} in the model{way if grown else ''}")
            sources[name] = _Saved(file, name, variable.first if grown else None)
        if differences:
            more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
            raise FormatError(f"{file.name} does not match the model: {'; '.join(differences[:_SHOWN])}{more}")
        if lacking := sorted(self._optional.keys() - file.types.keys()):
            warn(f"{file.name} lacks {lacking[:_SHOWN]}, so they have their first values")
        return sources

    def reset(self, sources: Mapping[str, Any]) -> None:
        """For devices that hold nothing."""
        for name, variable in self.all.items():
            variable.source, variable.edits, variable.home = sources[name], [], None

    def homes(self) -> dict[str, Home]:
        return {name: variable.home for name, variable in self.all.items() if variable.home}

    def can_move(self) -> bool:
        return all(variable.source is not None for variable in self.all.values())

    def settle(self, homes: Mapping[str, Home], plans: Iterable[Plan]) -> None:
        """Put variables that are on no device yet where some plans want them."""
        new = {name: home for name, home in homes.items() if self.all[name].home is None}
        if new:
            self._dispatcher.ask_in_turn(starmap(self._creation, self._side_by_side(new, plans)), ahead=len(new))
            self._dispatcher.ask_in_turn(chain(*starmap(self._filling, new.items())), _BLOCKS_AHEAD)
        for name, home in new.items():
            self.all[name].home = home

    def unsettle(self) -> None:
        """Take every variable off its devices. Only while they `can_move`."""
        for name, variable in self.all.items():
            if home := variable.home:
                variable.home = None
                self._dispatcher.ask(dict.fromkeys(home.devices, (("drop", (name,)), ())))

    def fix(self) -> None:
        """The devices now hold the only current value of each variable that they have."""
        for variable in self.all.values():
            if variable.home:
                variable.source, variable.edits = None, []
                variable.first = variable.first if isinstance(variable.first, Initializer) else None

    def read(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The rows at `ids`, a vector of valid row numbers."""
        variable = self.all[name]
        if variable.home is None:
            return _edited(variable, ids)
        found = np.empty((len(ids), *variable.shape[1:]), variable.dtype)
        for block in variable.blocks(len(ids)):
            owned = dict(_owners(variable.home, ids[block])[: None if variable.home.layout == "rows" else 1])
            answers = self._dispatcher.ask(
                {device: (("read", (name,)), [local]) for device, (_, local) in owned.items()}
            )
            for device, (places, _) in owned.items():
                found[block][places] = answers[device][0]
        return found

    def stream(self, name: str) -> Iterator[np.ndarray]:
        """All rows, a block at a time."""
        return (self.read(name, np.arange(block.start, block.stop)) for block in self.all[name].blocks())

    def write(self, name: str, ids: np.ndarray, rows: np.ndarray) -> None:
        variable = self.all[name]
        if variable.source is not None:
            variable.edits.append((ids.copy(), rows.copy()))
        if variable.home:
            self._dispatcher.ask_in_turn(self._writes(name, variable.home, ids, rows), _BLOCKS_AHEAD)

    def _side_by_side(self, homes: Mapping[str, Home], plans: Iterable[Plan]) -> Iterable[tuple[list[str], Home]]:
        """The variables in groups. An update finds a large table's slots sooner on the page of each row."""
        tables = {slot: table for plan in plans for slot, table in tables_of_slots(plan.graph).items()}
        groups: dict[Hashable, tuple[list[str], Home]] = {}
        for name, home in homes.items():
            variable = self.all[name]
            gains = variable.row_bytes <= _SHORT_ROW and variable.rows * variable.row_bytes >= LARGE_PIECE * home.shards
            key = tables.get(name, name) if gains else name, type_of(variable), home
            groups.setdefault(key, ([], home))[0].append(name)
        return groups.values()

    def _creation(self, names: Sequence[str], home: Home) -> Work:
        recipes = {name: encode_attr(self.all[name].source) if self.all[name].is_computed else None for name in names}
        shape, dtype = type_of(self.all[names[0]])
        return {
            device: (("create", (recipes, shape, dtype.name, k % home.shards, home.shards)), ())
            for k, device in enumerate(home.devices)
        }

    def _filling(self, name: str, home: Home) -> Iterator[Work]:
        variable = self.all[name]
        for block in () if variable.is_computed else variable.blocks():
            ids = np.arange(block.start, block.stop)
            yield from self._writes(name, home, ids, variable.source[ids])
        for ids, rows in variable.edits:
            yield from self._writes(name, home, ids, rows)

    def _writes(self, name: str, home: Home, ids: np.ndarray, rows: np.ndarray) -> Iterator[Work]:
        for block in self.all[name].blocks(len(ids)):
            owned = _owners(home, ids[block])
            yield {device: (("write", (name,)), [local, rows[block][places]]) for device, (places, local) in owned}


def _owners(home: Home, ids: np.ndarray) -> list[tuple[int, tuple[Any, np.ndarray]]]:
    """For each device that holds a piece: which of `ids` it has, and its own numbers for them."""
    if home.layout != "rows":
        return [(device, (slice(None), ids)) for device in home.devices]
    local, shard = np.divmod(ids, len(home.devices))
    return [(device, (shard == k, local[shard == k])) for k, device in enumerate(home.devices)]


def _edited(variable: Variable, ids: np.ndarray) -> np.ndarray:
    distinct, places = np.unique(ids, return_inverse=True)
    rows = variable.source[distinct]
    for edited, new in variable.edits:
        wanted = np.isin(edited, distinct)
        rows[np.searchsorted(distinct, edited[wanted])] = new[wanted]
    return rows[places]
