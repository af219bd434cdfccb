"""Folding a device's nodes into a tree with few branches at each level.

A fold is a run of nodes in the order in which they run. The top level shows what partitioning added, which is
transfers, concat nodes and sparse updates, and folds the model's own nodes between them by scope.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

_BRANCHES, _TOP_BRANCHES = 16, 150
_DEEPEST = 24  # scopes below this are not folded apart
_TRANSFERS = {"send": "to", "receive": "from"}


@dataclass(frozen=True)
class Entry:
    """A node as the page knows it. A transfer has a `peer` and a `size`."""

    number: int
    name: str
    op: str
    kind: str
    seconds: float
    peer: str | None = None
    size: int | None = None


def fold(entries: Sequence[Entry]) -> list[Any]:
    """Items for the page: each is a node's number, or a fold with items of its own."""

    def landmark(entry: Entry) -> object:
        return entry.kind if entry.kind in _TRANSFERS else entry.kind in ("concat", "update") and entry

    return _items([list(run) for _, run in groupby(entries, landmark)], 0, _TOP_BRANCHES)


def _items(runs: list[list[Entry]], depth: int, most: int = _BRANCHES) -> list[Any]:
    if len(runs) <= most:
        return [run[0].number if len(run) == 1 else _by_scope(run, depth) for run in runs]
    size = max(_BRANCHES // 2, math.ceil(len(runs) / _BRANCHES))
    parts = [runs[start : start + size] for start in range(0, len(runs), size)]
    return [_folded([entry for run in part for entry in run], _items(part, depth)) for part in parts]


def _by_scope(entries: list[Entry], depth: int) -> dict[str, Any]:
    """Divided at the outermost scope in which the entries differ."""
    deepest = min(_DEEPEST, max(entry.name.count("/") for entry in entries))
    for level in range(depth, deepest):
        if len(runs := _runs(entries, level)) > 1:
            return _folded(entries, _items(runs, level + 1))
    return _folded(entries, _items([[entry] for entry in entries], depth))


def _runs(entries: list[Entry], level: int) -> list[list[Entry]]:
    """Constants and inputs lie in no scope of their own, and must not cut one in two."""
    runs: list[list[Entry]] = [[]]
    current = None
    for entry in entries:
        if entry.kind != "source":
            scope = entry.name.split("/")[:-1][level : level + 1]
            if current is not None and (scope != current or not scope):
                runs.append([])
            current = scope
        runs[-1].append(entry)
    return runs


def _folded(entries: list[Entry], items: list[Any]) -> dict[str, Any]:
    seconds, kinds, size = defaultdict[str, float](float), {entry.kind for entry in entries}, None
    for entry in entries:
        seconds[entry.kind] += entry.seconds
    working = [entry for entry in entries if entry.kind != "source"] or entries
    if len(kinds) == 1 and entries[0].kind in _TRANSFERS:
        peers = list(dict.fromkeys(entry.peer for entry in entries))
        label = f"{_TRANSFERS[entries[0].kind]} {peers[0] if len(peers) == 1 else f'{len(peers)} devices'}"
        size = sum(entry.size or 0 for entry in entries)
    else:
        ops = dict.fromkeys(entry.op for entry in sorted(working, key=lambda entry: -entry.seconds))
        label = ", ".join(list(ops)[:3])
    return {
        "first": entries[0].number,
        "last": entries[-1].number,
        "label": label,
        "scope": _shared_scope(working),
        "kind": max(seconds, key=seconds.__getitem__),
        "bytes": size,
        "items": items,
    }


def _shared_scope(entries: list[Entry]) -> str:
    shared = []
    for parts in zip(*(entry.name.split("/")[:-1] for entry in entries), strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(f"{parts[0]}/")
    return "".join(shared)
