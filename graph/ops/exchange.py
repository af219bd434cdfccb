"""Ops that partitioning adds. Shard `k` of `n` holds the rows k, k + n, ... of a table.

a replica:  ids -> Route --ids--> Serve (on each shard) --rows--> Stitch -> rows
a replica:  ids, gradient rows -> Deal --pairs--> concat nodes -> SparseApply (on each shard)
"""

import numpy as np

from sparcel.graph.ops.lookup import NO_ROW, find, gather, gathered_shape, merge_rows, merged_types
from sparcel.graph.ops.sources import declared
from sparcel.graph.registry import define
from sparcel.graph.types import INDEX, Type, type_of


def _route(ids: np.ndarray, *, shards: int) -> list[np.ndarray]:
    """Where each id's row will stand in the shards' joined replies, then the distinct rows asked of each shard."""
    distinct = np.unique(ids[ids >= 0])
    owned = [distinct[distinct % shards == k] for k in range(shards)]
    return [find(np.concatenate(owned), ids), *(part // shards for part in owned)]


def _deal(*pairs: np.ndarray, shards: int, early: bool = False) -> list[np.ndarray]:
    """A merged (ids, rows) pair for each shard, in its own row numbers. An `early` one is never left to the update."""
    ids, rows = merge_rows(*pairs)
    owned = [ids % shards == k for k in range(shards)]
    return [part for mine in owned for part in (ids[mine] // shards, rows[mine])]


def _localize(ids: np.ndarray, *, start: int, stop: int, step: int) -> np.ndarray:
    """Positions within the piece that holds `range(start, stop, step)` of an axis."""
    mine = (ids >= start) & (ids < stop) & ((ids - start) % step == 0)
    return np.where(mine, (ids - start) // step, NO_ROW)


define("Route", lambda ids, *, shards: [type_of(ids), *[Type((None,), INDEX)] * shards], _route, several=True)
define(
    "Serve",
    lambda table, *ids: [Type(gathered_shape(table, part), table.dtype) for part in ids],
    lambda table, *ids: [gather(table, part) for part in ids],
    several=True,
)
define(
    "Stitch",
    lambda places, *replies: Type(gathered_shape(replies[0], places), replies[0].dtype),
    lambda places, *replies: gather(np.concatenate(replies), places),
)
define("Deal", lambda *pairs, shards, early=False: merged_types(*pairs) * shards, _deal, several=True)
define("Localize", lambda ids, **_: type_of(ids), _localize)
define(  # the flattened value in runs, one for each device that reduces it
    "Chunk",
    lambda x, *, sizes: [Type((size,), x.dtype) for size in sizes],
    lambda x, *, sizes: np.split(x.reshape(-1), np.cumsum(sizes)[:-1]),
    several=True,
    view=True,
)

# One message, which may carry several values or none, matched by its `key` and the `peer` device.
define("Send", lambda *values, peer, key: [], None, several=True)
define("Recv", lambda *, peer, key, types: [declared(shape=s, dtype=d) for s, d in types], None, several=True)
