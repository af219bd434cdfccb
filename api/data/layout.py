"""Finding a table in text, from its first rows: the separator, the title to skip, and whether there is a header."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import islice, pairwise, takewhile
from statistics import median_low
from typing import NamedTuple

from sparcel.data import names
from sparcel.data.cells import MISSING, is_number
from sparcel.data.rows import Row, Table, split
from sparcel.graph.errors import FormatError

SEPARATORS = ("::", "\t", ";", ",", "|")  # a tie goes to the one that is rarer in text
_COMMENTS = ("#", "%")
_SAMPLE_ROWS, _TITLE_ROWS = 200, 30
_log = logging.getLogger("sparcel")


class _Score(NamedTuple):
    """Of a separator. Among those that cut enough `rows` alike, the other fields decide, in their order."""

    gives_header: bool = False
    numbers: float = 0
    rows: int = 0


def find(text: bytes, separator: str | None, header: bool | None, wanted: Collection[str]) -> Table:
    if re.match(rb'\s*(\[\s*)?(\{\s*"|<[?!a-zA-Z][^,;\t\n]*>\s*[<\n])', text):
        raise FormatError("it holds JSON or markup; save it as CSV or Parquet")
    given, separator = separator, separator or _separator(text, wanted)
    rows = _sample(text, separator)
    if not rows:
        next(split(text, separator), None)  # raises if the first row is at fault
        raise FormatError("it is empty")
    if not given and all("\t" in "".join(row.cells) for row in rows):
        _log.warning("%r was taken for the separator, but tabs would do too; if they are, give separator=", separator)
    if separator == " ":
        rows = [_uncommented(row, len(rows[-1].cells), wanted) for row in rows]
    width = _usual_width(rows)
    usual = [row for row in rows if len(row.cells) == width]
    least = max(k + 1 for row in usual for k, cell in enumerate(row.cells) if cell)
    fitting = [row for row in rows if len(row.cells) >= least and not any(row.cells[width:])]

    first = _first_row(rows, fitting, median_low([_filled(row) for row in usual]), header, wanted)
    if first is not rows[0] and width == 2 and separator == "," and all(row.cells[-1].isdigit() for row in rows[1:]):
        raise FormatError(f"line {first.line} may be two cells, or one with a decimal comma; give separator=")

    if first not in fitting or not _has_header(first, fitting, header, wanted):
        return Table(text, separator, first.line, [""] * width, least)
    labels = [re.sub(r"^#\s+", "", cell) for cell in [*first.cells, *[""] * width][:width]]
    rest = (row for row in split(text, separator) if row.line > first.line)
    below = next((row for row in rest if "".join(row.cells).strip("-=+")), None)  # a line of dashes only underlines
    if below is None:
        raise FormatError(f"it has a header, at line {first.line}, and no rows")
    return Table(text, separator, below.line, labels, least)


def _first_row(
    rows: Sequence[Row], fitting: Sequence[Row], full: int, header: bool | None, wanted: Collection[str]
) -> Row:
    """The header, or with none, the first row of data. Such a row usually has `full` cells filled."""
    for row in takewhile(lambda row: not is_number(row.cells[0]), fitting[:_TITLE_ROWS] if header is not False else ()):
        if _names_all(row.cells, wanted):
            return row
    # A header is as full as the data, but for the name of an index. Titles, notes and group names are less so.
    first = next(row for row in fitting if _filled(row) + (not row.cells[0]) >= full)
    if _has_header(first, fitting, header, wanted, quiet=True):
        return first
    for row, after in pairwise(rows):  # with no header to go by, a row in doubt is kept, to fit or be refused
        is_comment = row.cells[0].startswith(_COMMENTS)
        if (
            row is first
            or is_number(row.cells[0])
            or not (is_comment or _filled(row) == 1 or after.line > row.line + 1)
        ):
            return row
        if not is_comment:
            _log.warning("line %d, %r, was taken for a title", row.line, row.cells[0][:80])
    return first


def _names_all(cells: Sequence[str], wanted: Collection[str]) -> bool:
    return bool(wanted) and all(names.matches(name, cells) for name in wanted) and not any(map(is_number, cells))


def _uncommented(row: Row, width: int, wanted: Collection[str]) -> Row:
    """`np.savetxt` writes its header as a comment, whose mark is a cell of its own. Other words may make it prose."""
    mark, *words = row.cells
    if mark in _COMMENTS and len(words) == width and _names_all(words, wanted):
        if len(wanted) == width:
            return Row(row.line, words)
        _log.warning("line %d, %r, was taken for a comment; if it is the header, ask for all its columns", *row)
    return row


def _sample(text: bytes, separator: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(FormatError):  # it may be the wrong separator; if not, reading the table will say so
        rows.extend(islice(split(text, separator), _SAMPLE_ROWS))
    return rows


def _usual_width(rows: Sequence[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    if len(counts) > 1 and len(rows[-1].cells) > 1:
        counts.pop(1, None)  # a small table may have more lines of title than rows
    return max(counts, key=counts.__getitem__)


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _separator(text: bytes, wanted: Collection[str]) -> str:
    """Of those that cut most rows into the same number of cells, the one with the best score."""
    scores = {}
    for separator in SEPARATORS:
        rows = _sample(text, separator)
        if rows and (width := _usual_width(rows)) > 1:
            even = [row for row in rows if len(row.cells) == width]
            if 2 * len(even) >= sum(row.line >= even[0].line for row in rows) and (len(even) > 1 or len(rows) < 4):
                numbers = sum(is_number(cell) for row in even for cell in row.cells) / (len(even) * width)
                scores[separator] = _Score(_names_all(even[0].cells, wanted), numbers, len(even))
    most = max((score.rows for score in scores.values()), default=0)
    if "," in scores and scores[","].rows < scores.get(";", _Score()).rows:  # decimal commas, which the header lacks
        del scores[","]
    best = max((s for s in scores if scores[s].rows >= 0.6 * most), key=lambda s: scores[s][:-1], default="")
    if best in ("", ",") and (spaced := _spaced(text)):
        only_numbers = all(is_number(cell) and cell[-1] != "," for row in spaced[1:] for cell in row.cells)
        if not best or (only_numbers and len(spaced) > 1):  # its commas are decimal ones
            return " "
    return best or "\t"  # with none, there is one column


def _spaced(text: bytes) -> Sequence[Row]:
    """The rows of a table that is separated by spaces, if it is one. Any words have spaces, so the first must fit."""
    rows = [row for row in _sample(text, " ") if not row.cells[0].startswith(_COMMENTS)]
    gaps = [k + 1 for k, (row, after) in enumerate(pairwise(rows[:_TITLE_ROWS])) if after.line > row.line + 1]
    starts = (start for start in (0, *gaps[:1]) if rows and len(rows[start].cells) == _usual_width(rows[start:]) > 1)
    return rows[next(starts, len(rows)) :]


def _has_header(
    row: Row, rows: Sequence[Row], given: bool | None, wanted: Collection[str], quiet: bool = False
) -> bool:
    """Whether `row` differs from those below it as names do."""
    if given is not None:
        return given
    if any(names.matches(name, row.cells) for name in wanted if not is_number(name)):
        return True
    below = [other.cells for other in rows if other.line > row.line] or [[""] * len(row.cells)]
    columns = [(cell, [value for value in values if value]) for cell, *values in zip(row.cells, *below, strict=False)]
    columns = [(cell, values) for cell, values in columns if cell.lower() not in MISSING]
    numbers = [cell for cell, _ in columns if is_number(cell)]
    over_numbers = any(not is_number(cell) and _mostly(map(is_number, values)) for cell, values in columns)
    # A word over nothing but numbers, beside a number. A header would have named one of those wanted.
    mixed = not wanted and any(v and not _has_digit(cell) and all(map(is_number, v)) for cell, v in columns)
    if numbers and (mixed or _counts_up(numbers)) and not quiet:
        raise FormatError(
            f"line {row.line} may be a header or a row: {row.cells[:10]}. Mend it, or give header=True or header=False"
        )
    if numbers or over_numbers:
        return not numbers
    # All is text. Ids tend to hold digits and to come again, and names do neither.
    if any(cell in values for cell, values in columns):
        return False
    coded = [_has_digit(cell) for cell, values in columns if _mostly(map(_has_digit, values))]
    if coded:
        return not any(coded)
    if not quiet and len(rows) > 1:
        taken = "a row" if wanted else "the header"
        _log.warning("line %d, %r, was taken for %s; if that is wrong, give header=", row.line, row.cells[:10], taken)
    return not wanted


def _mostly(votes: Iterable[bool]) -> bool:
    counts = Counter(votes)
    return counts[True] > counts[False]


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _counts_up(cells: Sequence[str]) -> bool:
    """Like the years that name columns, or the 0, 1, 2 that pandas writes for columns with no names."""
    if not all(re.fullmatch("[0-9]{1,4}", cell) for cell in cells):
        return False
    plausible = (cells[0] == "0" and len(cells) > 2) or (1900 <= int(cells[0]) < 2100 and len(cells) > 1)
    return plausible and all(int(b) == int(a) + 1 for a, b in pairwise(cells))
