"""What has been done to a job's state since its last checkpoint, so that it can be done again."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from sparcel.runtime import wire

MEMORY_BYTES = 32 << 20  # the arrays beyond these wait in a file that has no name
_MOST_ENTRIES = 50_000


class Journal:
    """`full` asks for a checkpoint now: the entries are too many, or the disk took no more."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.full = folder, False
        self._entries: list[tuple[Any, tuple[str, ...], wire.Layout, bytearray | range]] = []
        self._file: IO[bytes] | None = None
        self._held = self._spilled = 0

    def add(self, action: Any, arrays: Mapping[str, np.ndarray]) -> None:
        values = list(arrays.values())
        layout, size = wire.lay_out(values)
        block = wire.packed(layout, size, values)
        place = self._spill(block) if self._held + size > MEMORY_BYTES else None
        self._held += size if place is None else 0
        self._entries.append((action, tuple(arrays), layout, block if place is None else place))
        self.full |= len(self._entries) >= _MOST_ENTRIES

    def __iter__(self) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
        for action, names, layout, block in self._entries:
            data = self._read(block) if isinstance(block, range) else block
            yield action, dict(zip(names, wire.views(data, layout), strict=True))

    def clear(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._entries, self._file, self.full = [], None, False
        self._held = self._spilled = 0

    def _spill(self, block: bytearray) -> range | None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            self._file.seek(self._spilled)
            left = memoryview(block)
            while left:
                left = left[self._file.write(left) :]
        except OSError:
            self.full = True
            return None
        self._spilled += len(block)
        return range(self._spilled - len(block), self._spilled)

    def _read(self, place: range) -> np.ndarray:
        assert self._file
        self._file.seek(place.start)
        return np.fromfile(self._file, np.uint8, len(place))
