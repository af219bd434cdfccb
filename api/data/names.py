"""Finding the columns that were asked for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sparcel.graph.errors import FormatError


def matches(wanted: str, labels: Sequence[str]) -> list[int]:
    """The positions of the labels that fit best: an earlier alternative first, and an exact spelling first."""
    for name in (wanted, *wanted.split("|")):
        for spelling in (str, _plain, lambda label: _plain(label).removesuffix("id") or "id"):
            if found := [k for k, label in enumerate(labels) if label and spelling(label) == spelling(name)]:
                return found
    return []


def _plain(label: str) -> str:
    return re.sub(r"[\W_]", "", label.casefold()) or label


def select(labels: Sequence[str], wanted: Mapping[str, Any] | None) -> dict[str, tuple[int, Any]]:
    """The position and the type of each column to read. With no header, every label is empty."""
    if wanted is None:
        names = [label or str(k) for k, label in enumerate(labels)]
        if len(set(names)) < len(names):
            raise FormatError(f"two columns are named {max(names, key=names.count)!r}; rename one, or give columns=")
        return {name: (k, None) for k, name in enumerate(names)}
    if not any(labels) and len(labels) < len(wanted):
        raise FormatError(f"it has {len(labels)} column(s) and no header, but {len(wanted)} are needed: {[*wanted]}")
    chosen: dict[str, tuple[int, Any]] = {}
    for k, (name, kind) in enumerate(wanted.items()):
        found = matches(name, labels) if any(labels) else matches(name, [*map(str, range(len(labels)))]) or [k]
        if len(found) != 1:
            raise FormatError(f"{len(found) or 'no'} columns match {name!r}; choose among {list(labels[:100])}")
        chosen[name if name in labels else name.partition("|")[0]] = found[0], kind
    return chosen
