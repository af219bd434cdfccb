"""Reading a table: bytes (sources.py), then rows and columns (layout.py), then numbers and text (cells.py)."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sparcel.graph.errors import FormatError, SparcelError, TraceError, printable

_TYPES = (None, str, int, float)


def read_table(
    path: str | os.PathLike[str],
    columns: Sequence[str] | Mapping[str, type | None] | None = None,
    *,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """The columns of a Parquet file, or of text separated by commas, semicolons, tabs, `|`, `::` or spaces.

    Numbers become int64 or float64, with NaN for a missing one. Text, and ids such as `0104257`, stay `str`.

    `columns` names the columns to read, and may map each name to `str`, `int` or `float`. Letter case, punctuation
    and a final "id" need not match, and "item|movie" reads either as "item". In a file with no header, these are
    the names of the first columns, which also go by "0", "1", and so on.

    `header`, `separator`, `decimal` ("." or ",") and `encoding` are found from the file unless given. Where the
    file is ambiguous or damaged, a FormatError names the line and the way out.
    """
    if not all(map(importlib.util.find_spec, ("pyarrow", "chardet"))):
        raise SparcelError("read_table needs the `data` extra: pip install 'sparcel[data]'")
    from sparcel.data import sources

    if columns is not None and not isinstance(columns, Mapping):
        columns = dict.fromkeys([columns] if isinstance(columns, str) else columns)
    if columns is not None and not (columns and all(isinstance(k, str) and v in _TYPES for k, v in columns.items())):
        raise SparcelError(f"columns must be names, or map names to str, int, float or None; got {columns!r}")
    if decimal not in (None, ".", ",") or header not in (None, True, False):
        raise SparcelError(f'decimal is "." or ",", and header is True or False; got {decimal!r} and {header!r}')
    if separator is not None and (not isinstance(separator, str) or not separator or set(separator) & set('"\r\n')):
        raise SparcelError(f"{separator!r} cannot be a separator")
    name = os.path.expanduser(os.fspath(path))
    try:
        content = sources.load(name, encoding, [k for k, kind in (columns or {}).items() if kind is str])
        if isinstance(content, bytes):
            return _from_text(content, columns, header, separator, decimal)
        return _from_parquet(content, columns)
    except (FormatError, TraceError, *sources.UNREADABLE) as error:
        raise FormatError(printable(f"{name}: {getattr(error, 'strerror', None) or error}")) from None


def _from_text(
    text: bytes, wanted: Mapping[str, Any] | None, header: bool | None, separator: str | None, decimal: str | None
) -> dict[str, Any]:
    from sparcel.data import cells, layout, names, rows

    table = layout.find(text, separator, header, wanted or {})
    found = list(cells.without_totals(rows.columns(table), table.line_of))
    while not table.names[len(found) - 1] and not wanted and len(found) > 1 and rows.is_blank(found[-1]):
        found.pop()  # left by a separator at the end of each line
    columns = {
        name: cells.Column(name, found[k], kind, table.line_of)
        for name, (k, kind) in names.select(table.names[: len(found)], wanted).items()
    }
    return cells.typed(columns, decimal, table.separator)


def _from_parquet(source: Any, wanted: Mapping[str, Any] | None) -> dict[str, Any]:
    import pyarrow as pa

    from sparcel.data import names
    from sparcel.frames import column_array

    labels = [label for label in source.schema.names if not label.startswith("__index_level_")]  # pandas' own
    chosen = names.select(labels, wanted)
    table, arrays = source.read([labels[k] for k, _ in chosen.values()]), {}
    for name, (k, kind) in chosen.items():
        column = table[labels[k]]
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if kind is str and pa.types.is_floating(column.type):  # as pandas stores ids once one is missing
            with suppress(pa.ArrowInvalid):  # they are not all whole, or too large to be exact
                (whole := column.cast(pa.int64())).cast(column.type)
                column = whole
        if kind and not pa.types.is_nested(column.type):
            column = column.cast({str: pa.large_string(), int: pa.int64(), float: pa.float64()}[kind])
        if column.null_count and kind is int:
            raise FormatError(f"the column {name!r} has {column.null_count} missing value(s), so it cannot be int")
        if column.null_count and (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)):
            column = column.cast(pa.float64())  # which refuses to round
        elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            column = column.fill_null("")
        arrays[name] = column_array(column, name)
    return arrays
