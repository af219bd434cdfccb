"""Cutting text into rows and cells."""

import csv
import io
import logging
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
_log = logging.getLogger("sparcel")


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
    found = [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks]
    if table.separator == "\t":
        _warn_of_swallowed_rows(table, found)
    return found


def _warn_of_swallowed_rows(table: Table, found: list[pa.ChunkedArray]) -> None:
    """Tab-separated files often leave quotes as they are, and two stray ones would make a cell of the rows between."""
    for column in found:
        if (row := pc.index(pc.match_substring_regex(column, r"(?s)\t.*\n|\n.*\t"), True).as_py()) >= 0:
            _log.warning("line %d has a quoted cell that holds tabs and lines, which may be rows", table.line_of(row))


def _plain_columns(table: Table) -> list[pa.ChunkedArray] | None:
    """Arrow's parser, where it reads as `split` does."""
    body, separator = table.text.split(b"\n", table.start - 1)[-1], table.separator
    if _STAND_IN.encode() in body or (separator == " " and (b"  " in body or b"\t" in body)):
        return None
    if b'"' not in body:
        body, separator = body.replace(separator.encode(), _STAND_IN.encode()), _STAND_IN
    elif not _is_plainly_quoted(body, separator):
        return None
    names = [str(k) for k in range(len(table.names))]
    parsed = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    found = [pc.utf8_trim_whitespace(column) for column in parsed.columns]
    # A row that starts with an empty cell may be blank, or indented.
    if pc.any(pc.equal(found[0], "")).as_py():
        if table.separator == " ":
            return None
        filled = pc.not_equal(pc.binary_join_element_wise(*found, pa.scalar("", pa.large_string())), "")
        found = [column.filter(filled) for column in found]
    return found


def _is_plainly_quoted(body: bytes, separator: str) -> bool:
    """Whether quotes only enclose whole cells of one line. Arrow would take an open quote for one long cell."""
    if separator not in (",", ";", "\t", "|"):
        return False
    cell = f'("([^"\\n]|"")*"|[^"\\n{separator}]*)'
    pattern = f"^{cell}([\\n{separator}]{cell})*$"
    return bool(pc.match_substring_regex(pa.scalar(body, pa.large_binary()), pattern).as_py())


def is_blank(column: pa.ChunkedArray) -> bool:
    return not pc.any(pc.not_equal(column, "")).as_py()
