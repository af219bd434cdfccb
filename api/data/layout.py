"""Finding a table in text, from its first rows: the separator, the title to skip, and whether there is a header."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice, pairwise
from statistics import median_low

from sparcel.data import names
from sparcel.data.cells import MISSING, is_number
from sparcel.data.rows import Row, Table, split
from sparcel.graph.errors import FormatError

SEPARATORS = ("::", "\t", ";", ",", "|")  # a tie goes to the one that is rarer in text
_SAMPLE_ROWS = 200
_log = logging.getLogger("sparcel")


def find(text: bytes, separator: str | None, header: bool | None, wanted: Iterable[str]) -> Table:
    if re.match(rb'\s*(\[\s*)?(\{\s*"|<[?!a-zA-Z][^,;\t\n]*>\s*[<\n])', text):
        raise FormatError("it holds JSON or markup; save it as CSV or Parquet")
    separator = separator or _separator(text)
    rows = _sample(text, separator)
    if not rows:
        next(split(text, separator), None)  # raises if the first row is at fault
        raise FormatError("it is empty")
    width = _usual_width(rows)
    usual = [row for row in rows if len(row.cells) == width]
    least = max(k + 1 for row in usual for k, cell in enumerate(row.cells) if cell)
    fitting = [row for row in rows if len(row.cells) >= least and not any(row.cells[width:])]

    # A header is as full as the data, but for the name of an index. Titles, notes and group names are less so.
    full = median_low([_filled(row) for row in usual])
    first = next((row for row in fitting if _filled(row) + (not row.cells[0]) >= full), usual[0])
    if first is not rows[0] and not _has_header(first, fitting, header, wanted, quiet=True):
        first = next(
            row for row, after in zip(rows, [*rows[1:], None], strict=True) if not _is_title(row, after, first)
        )
    if first is not rows[0] and width == 2 and separator == "," and all(row.cells[-1].isdigit() for row in rows[1:]):
        raise FormatError(f"line {first.line} may be two cells, or one with a decimal comma; give separator=")

    if first not in fitting or not _has_header(first, fitting, header, wanted):
        return Table(text, separator, first.line, [""] * width, least)
    labels = [re.sub(r"^#\s+", "", cell) for cell in [*first.cells, *[""] * width][:width]]
    below = next((row for row in split(text, separator) if row.line > first.line), None)
    if below is None:
        raise FormatError(f"it has a header, at line {first.line}, and no rows")
    return Table(text, separator, below.line, labels, least)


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


def _separator(text: bytes) -> str:
    """Of those that cut most rows into the same number of cells, the one that gives the most numbers."""
    scores = {}
    for separator in SEPARATORS:
        rows = _sample(text, separator)
        if rows and (width := _usual_width(rows)) > 1:
            even = [row for row in rows if len(row.cells) == width]
            if 2 * len(even) >= sum(row.line >= even[0].line for row in rows) and (len(even) > 1 or len(rows) < 4):
                numbers = sum(is_number(cell) for row in even for cell in row.cells) / (len(even) * width)
                scores[separator] = len(even), numbers
    if scores:
        most = max(count for count, _ in scores.values())
        return max((each for each in scores if scores[each][0] >= 0.6 * most), key=lambda each: scores[each][1])
    rows = [row for row in _sample(text, " ") if not row.cells[0].startswith(("#", "%"))]
    return " " if rows and len(rows[0].cells) == _usual_width(rows) > 1 else "\t"  # else there is one column


def _is_title(row: Row, after: Row | None, first: Row) -> bool:
    """Whether a row above a table with no header can be dropped. In doubt it is kept, to fit or be refused."""
    if row.line >= first.line or after is None or is_number(row.cells[0]):
        return False
    return _filled(row) == 1 or row.cells[0].startswith(("#", "%")) or after.line > row.line + 1


def _has_header(row: Row, rows: Sequence[Row], given: bool | None, wanted: Iterable[str], quiet: bool = False) -> bool:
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
    if numbers and (over_numbers or _counts_up(numbers)) and not quiet:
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
