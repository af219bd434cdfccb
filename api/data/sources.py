"""From a path to Parquet, or to text in UTF-8. What a file holds is told from its bytes, never from its name."""

import io
import logging
import lzma
import os
import zipfile
import zlib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import chardet
import pyarrow as pa
import pyarrow.dataset
import pyarrow.fs
import pyarrow.parquet as pq

from sparcel.data import names
from sparcel.graph.errors import FormatError

MAX_BYTES = 16 << 30
UNREADABLE = (OSError, EOFError, pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error, NotImplementedError)
_CODECS = {b"\x1f\x8b": "gzip", b"BZh91AY": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_CODECS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 9)}
_log = logging.getLogger("sparcel")


def load(path: str, encoding: str | None, texts: Collection[str]) -> Any:
    """Bytes of text with plain line ends, or something with Parquet's `schema` and `read(columns)`.

    `texts` are the columns that are wanted as text.
    """
    if os.path.isdir(path):
        return _folder(os.path.abspath(path), texts)
    with Path(path).open("rb") as file:
        data = _drained(file)
    data = _unpacked(data)
    if data.startswith(b"PAR1"):
        return pq.ParquetDataset(pa.BufferReader(data))
    text = _decoded(data, encoding, path).removeprefix("\ufeff").rstrip("\x1a")
    return text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _folder(path: str, texts: Collection[str]) -> Any:
    """Parquet files, as Spark and Ray write them. Arrow goes by the first one's columns, and reads `id=007` as 7."""
    opened = partial(pq.ParquetDataset, path, filesystem=pyarrow.fs.LocalFileSystem())
    found = opened(partitioning=None)
    stored = [part.physical_schema.names for part in found.fragments]
    folders = {part for file in found.files for part in Path(file).parent.relative_to(path).parts if "=" in part}
    named = {part.partition("=")[0] for part in folders}
    # Polars stores the folders' columns in each file too, and Arrow cannot reconcile the two.
    found = found if named and all(named <= set(labels) for labels in stored) else opened()
    if later := {name for labels in stored for name in labels} - set(found.schema.names):
        _log.warning("the first file in %r lacks the columns %r, so they are left out", path, sorted(later))
    keys = {field.name: field.type.value_type for field in found.schema if field.name not in stored[0]}
    spelled = {[*keys][k]: pa.string() for name in texts for k in names.matches(name, [*keys])}
    return opened(partitioning=pyarrow.dataset.HivePartitioning(pa.schema(keys | spelled))) if spelled else found


def _unpacked(data: bytes) -> bytes:
    for magic, codec in _CODECS.items():
        if data.startswith(magic):
            return _drained(pa.CompressedInputStream(pa.BufferReader(data), codec))
    if data.startswith(b"\xfd7zXZ"):
        return _drained(lzma.LZMAFile(io.BytesIO(data)))
    if data.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        files = [file for file in archive.infolist() if not file.is_dir() and not file.filename.startswith("__MACOSX")]
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise FormatError("it is a spreadsheet; save it as CSV")
        if len(files) != 1 or files[0].flag_bits & 1:
            raise FormatError(f"it is an archive of {len(files)} file(s), or has a password; unpack it first")
        return _drained(archive.open(files[0]))
    return data


def _drained(stream: Any) -> bytes:
    held = io.BytesIO()
    while chunk := stream.read(1 << 24):
        if held.tell() + len(chunk) > MAX_BYTES:
            raise FormatError(f"it holds over {MAX_BYTES >> 30} GiB; stream it as a Ray Dataset instead")
        held.write(chunk)
    return held.getvalue()


def _decoded(data: bytes, encoding: str | None, path: str) -> str:
    if data[257:262] == b"ustar":
        raise FormatError("it is a tar archive; unpack it first")
    if encoding is None and (b"\0" in data[:1000] or not _is_utf8(data)):
        wide = b"\0" in data[:1000]  # ASCII lines say nothing of any other encoding, and may fill the start of the file
        telling = data if wide else b"\n".join(line for line in data.split(b"\n") if not line.isascii())
        if not (encoding := chardet.detect(telling[:200_000])["encoding"]):
            raise FormatError("it is neither text nor Parquet; if it is text, give its encoding=")
        if not encoding.lower().startswith(("utf", "ascii")):
            seen = telling.partition(b"\n")[0][:80].decode(encoding, "replace")
            _log.warning(
                "%r is not UTF-8. As %s, it has the line %r; if that is wrong, give encoding=", path, encoding, seen
            )
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        raise FormatError(f"line {line} is not {encoding}; give the file's encoding=") from None
    except LookupError:
        raise FormatError(f"there is no encoding {encoding!r}") from None


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
