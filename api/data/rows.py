"""Cutting text into rows and cells."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sparcel.graph.errors import FormatError

_STAND_IN = "\x1f"  # the parsers take a separator of one character
_CHUNK_ROWS = 1 << 15


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """The data starts at line `start`. A row has at least `least` cells, and none filled beyond those in `names`."""

    text: bytes = field(repr=False)
    separator: str
    start: int
    names: list[str]
    least: int

    def rows(self) -> Iterator[Row]:
        return (row for row in split(self.text, self.separator) if row.line >= self.start)

    def line_of(self, row: int) -> int:
        return next(islice(self.rows(), row, None)).line


def split(text: bytes, separator: str) -> Iterator[Row]:
    """The rows that are not blank. The separator " " stands for any run of spaces and tabs."""
    lines: Iterator[str] = io.TextIOWrapper(io.BytesIO(text), "utf-8", newline="\n")
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    numbered = enumerate(lines, 1)
    delimiter = separator if len(separator) == 1 else _STAND_IN
    for number, line in numbered:
        if '"' not in line:
            cells = re.split(" +", line) if separator == " " else line.split(separator)
        else:
            cells = _quoted(number, line, numbered, separator, delimiter)
        if any(cells := [cell.strip() for cell in cells]):
            yield Row(number, cells)


def _quoted(number: int, line: str, numbered: Iterator[tuple[int, str]], separator: str, delimiter: str) -> list[str]:
    """The row that starts with `line`. It takes more lines while a quote is open."""
    taken = [line]

    def lines() -> Iterator[str]:
        while taken[-1]:
            yield re.sub(f'(?<=") +(?={re.escape(delimiter)}|$)', "", taken[-1].replace(separator, delimiter))
            taken.append(next(numbered, (0, ""))[1])

    try:
        cells = next(csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        if len(taken) == 1 and "limit" not in str(error):  # a title such as: "Weird Al" Yankovic
            return line.split(separator)
        raise FormatError(f"line {number} opens a quote that is not closed, or has a cell of over 128 KiB") from None
    return [cell.replace(delimiter, separator) for cell in cells]


def columns(table: Table) -> list[pa.ChunkedArray]:
    """Each column's cells, as text, for the rows that `table.rows()` gives."""
    with suppress(pa.ArrowInvalid):  # the slower way is the more patient, and knows its line
        if found := _plain_columns(table):
            return found
    width, rows = len(table.names), table.rows()
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while some := list(islice(rows, _CHUNK_ROWS)):
        for line, cells in some:
            if len(cells) != width and (len(cells) < table.least or any(cells[width:])):
                raise FormatError(
                    f"line {line} has {len(cells)} cell(s) where the table has {table.least}: "
                    f"{table.separator.join(cells)[:80]!r}. Mend or remove it; a cell that holds {table.separator!r} "
                    "needs quotes"
                )
        padded = zip_longest([""] * width, *(row.cells for row in some), fillvalue="")
        for chunk, (_, *column) in zip(chunks, padded, strict=False):
            chunk.append(pa.array(column, pa.large_string()))
    return [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]


def _plain_columns(table: Table) -> list[pa.ChunkedArray] | None:
    """Arrow's parser, for text with no quotes. It would take a quote that is never closed for one long cell."""
    body, separator = table.text.split(b"\n", table.start - 1)[-1], table.separator
    if b'"' in body or _STAND_IN.encode() in body or (separator == " " and (b"  " in body or b"\t" in body)):
        return None
    names = [str(k) for k in range(len(table.names))]
    parsed = pyarrow.csv.read_csv(
        pa.BufferReader(body.replace(separator.encode(), _STAND_IN.encode())),
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter=_STAND_IN),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    found = [pc.utf8_trim_whitespace(column) for column in parsed.columns]
    # A row that starts with an empty cell may be blank, or indented.
    if pc.any(pc.equal(found[0], "")).as_py():
        if separator == " ":
            return None
        filled = pc.not_equal(pc.binary_join_element_wise(*found, pa.scalar("", pa.large_string())), "")
        found = [column.filter(filled) for column in found]
    return found


def is_blank(column: pa.ChunkedArray) -> bool:
    return not pc.any(pc.not_equal(column, "")).as_py()
