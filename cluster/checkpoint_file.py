"""One checkpoint: an uncompressed `.npz` file, which `numpy.load` also reads.

Its last member is a msgpack manifest, and its comment is a checksum of the whole file. Files are untrusted: the
reader takes types and offsets from the manifest alone, and checks them against the file's size.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import msgpack
import numpy as np

from sparcel.graph.codec import pack, unpack
from sparcel.graph.errors import FormatError
from sparcel.graph.types import DTYPES, Type, Typed

VERSION = 1
_MANIFEST = "manifest.msgpack"
_BLANK = b"00000000"  # what stands in the checksum's place while it is computed
_ALIGNMENT, _READ_BYTES = 64, 1 << 20
_MALFORMED = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError, OSError),
    *(struct.error, zipfile.BadZipFile, msgpack.UnpackException),
)


@dataclass
class Position:
    """How far one call of `fit` has come. `data` tells its data from others'."""

    data: str
    epoch: int = 0
    batch: int = 0
    loss: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    ended: bool = False
    stopped: bool = False  # by a callback


@dataclass(frozen=True)
class Choices:
    """What the planner chose for a `setting` of devices and strategy. `replicas` is 0 if nothing is mirrored."""

    setting: str = ""
    layouts: Mapping[str, str] = field(default_factory=dict)
    replicas: int = 0


@dataclass(frozen=True)
class Record:
    """All of a job's state but its arrays."""

    steps: int
    seed: int
    positions: Sequence[Position]
    choices: Choices


def write_checkpoint(
    file: BinaryIO, record: Record, types: Mapping[str, Typed], blocks: Callable[[str], Iterable[np.ndarray]]
) -> None:
    tally, arrays = _Tally(file), {}
    with zipfile.ZipFile(tally, "w") as archive:  # type: ignore[call-overload]
        archive.comment = _BLANK
        for name, type_ in types.items():
            with archive.open(_member(name), "w", force_zip64=True) as member:
                member.write(_npy_header(type_, tally.size))
                arrays[name] = (type_.dtype.name, type_.shape, tally.size)
                for block in blocks(name):
                    member.write(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
        manifest = {
            "sparcel": "checkpoint",
            "version": VERSION,
            "arrays": arrays,
            "steps": record.steps,
            "seed": str(record.seed),  # it may outgrow 64 bits
            "positions": [vars(position) for position in record.positions],
            **vars(record.choices),
        }
        archive.writestr(zipfile.ZipInfo(_MANIFEST), pack(manifest))
    file.seek(-len(_BLANK), os.SEEK_END)
    file.write(b"%08x" % tally.checksum)


class _Tally:
    """It cannot seek, so the archive is written straight through, and one checksum covers it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush = file, file.flush
        self.size = self.checksum = 0

    def write(self, data: Any) -> int:
        self.size, self.checksum = self.size + len(data), zlib.crc32(data, self.checksum)
        return self._file.write(data)


def _member(name: str) -> zipfile.ZipInfo:
    """Whoever unzips it gets no path that leaves their folder."""
    plain = quote(name, safe="/ :", errors="surrogatepass").replace("..", "%2E%2E")
    return zipfile.ZipInfo(("%2F" + plain[1:] if plain.startswith("/") else plain) + ".npy")


def _npy_header(type_: Typed, start: int) -> bytes:
    """NumPy's own writer aligns the data within the member; this aligns it within the file."""
    text = repr({"descr": type_.dtype.str, "fortran_order": False, "shape": tuple(map(int, type_.shape))})
    text += " " * (-(start + 10 + len(text) + 1) % _ALIGNMENT) + "\n"
    return np.lib.format.magic(1, 0) + struct.pack("<H", len(text)) + text.encode()


class CheckpointFile:
    """Checked when it is opened, and readable from then on, even if it is pruned."""

    def __init__(self, path: Path) -> None:
        self.name = repr(str(path))
        if not path.is_file():
            raise FormatError(f"there is no checkpoint at {self.name}")
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise FormatError(f"{self.name} cannot be read: {error.strerror}") from error
        weakref.finalize(self, self._file.close)
        try:
            self._size = os.fstat(self._file.fileno()).st_size
            with zipfile.ZipFile(self._file) as archive:
                self._read_manifest(archive)
        except _MALFORMED as error:
            raise FormatError(f"{self.name} is damaged, or is not a Sparcel checkpoint: {error!r}") from error

    def rows(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The file is mapped only for the moment, so its pages do not pile up in this process."""
        return np.atleast_1d(self._array(name, self._map(mmap.ACCESS_READ)))[ids]

    def arrays(self) -> dict[str, np.ndarray]:
        memory = self._map(mmap.ACCESS_COPY)
        return {name: self._array(name, memory) for name in self.types}

    def _map(self, access: int) -> mmap.mmap:
        try:
            memory = mmap.mmap(self._file.fileno(), self._size, access=access)
        except (ValueError, OSError) as error:
            raise FormatError(f"{self.name} can no longer be read: {error}") from error
        if memory[-len(_BLANK) :] != self._checksum:
            raise FormatError(f"{self.name} was written over before its arrays were read; restore it again")
        return memory

    def _array(self, name: str, memory: mmap.mmap) -> np.ndarray:
        return np.ndarray(*self.types[name], memory, self._offsets[name])

    def _read_manifest(self, archive: zipfile.ZipFile) -> None:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")
        manifest = unpack(archive.read(_MANIFEST))
        if manifest["sparcel"] != "checkpoint":
            raise ValueError("its manifest is of another kind")
        if manifest["version"] != VERSION:
            raise FormatError(f"{self.name} has the format version {manifest['version']!r}; upgrade Sparcel to read it")
        if not self._is_whole():
            member = archive.testzip()
            place = f"the array {unquote(member.removesuffix('.npy'))!r}" if member else "its index"
            raise FormatError(f"{self.name} is damaged in {place}: the checksum does not match")
        self.types: dict[str, Type] = {}
        self._offsets: dict[str, int] = {}
        end = 0
        for name, (dtype, shape, offset) in manifest["arrays"].items():
            self.types[_text(name)] = type_ = Type(tuple(map(_count, shape)), DTYPES[dtype])
            start, end = end, _count(offset) + math.prod(type_.shape) * type_.dtype.itemsize
            if offset < start or end > self._size:
                raise ValueError(f"the array {name!r} does not lie within the file")
            np.broadcast_to(type_.dtype.type(), shape)  # an empty array may still claim a shape that NumPy refuses
            self._offsets[name] = offset
        self.record = _record(manifest)

    def _is_whole(self) -> bool:
        checksum, body = 0, self._size - len(_BLANK)
        self._file.seek(0)
        for start in range(0, body, _READ_BYTES):
            checksum = zlib.crc32(self._file.read(min(_READ_BYTES, body - start)), checksum)
        self._checksum = self._file.read()
        return self._checksum == b"%08x" % zlib.crc32(_BLANK, checksum)


def _record(manifest: Mapping[str, Any]) -> Record:
    positions = [
        Position(
            *(_text(saved["data"]), _count(saved["epoch"]), _count(saved["batch"])),
            *([*map(float, saved["loss"])], [*map(float, saved["validation"])]),
            *(bool(saved["ended"]), bool(saved["stopped"])),
        )
        for saved in manifest["positions"]
    ]
    layouts = {_text(name): _text(layout) for name, layout in manifest["layouts"].items()}
    choices = Choices(_text(manifest["setting"]), layouts, _count(manifest["replicas"]))
    return Record(_count(manifest["steps"]), int(_text(manifest["seed"])), positions, choices)


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.40} is not text")
    return value
