"""From columns of text to numbers, where they are numbers. Each distinct cell is looked at once."""

import logging
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparcel.graph.errors import FormatError

MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n", "?", "-")
_GROUPING = {".": "[,'\u2019\u00a0\u202f]", ",": "[.'\u2019\u00a0\u202f]"}  # what may stand between thousands
_NUMBERS = {
    mark: f"^[-+\u2212]?((([0-9]+|[1-9][0-9]{{0,2}}({between}[0-9]{{3}})+)([{mark}][0-9]*)?|[{mark}][0-9]+)"
    "([eE][-+]?[0-9]+)?|[iI]nf|[iI]nfinity|INF)$"
    for mark, between in _GROUPING.items()
}
_ANY_NUMBER = re.compile("|".join(_NUMBERS.values()))
_PADDED = "^0[0-9]+$"
_CODE = "^[-_A-Za-z0-9]*[0-9][-_A-Za-z0-9]*$"  # such as C536379, among ids that are mostly digits
_AMOUNT = r"^(-?\p{Sc} ?-?[0-9][0-9.,]*|-?[0-9][0-9.,]*\pZ?(\p{Sc}|%))$"
_TOTAL = re.compile(r"(?i)(grand |sub)?(total|sum|gesamt|totaal|итого|合計|合计)\w{0,5}:?")
_log = logging.getLogger("sparcel")


def is_number(cell: str) -> bool:
    return bool(_ANY_NUMBER.match(cell))


class Column:
    """`kind` is the type that was asked for, or None. Masks are over the distinct cells, in order of appearance."""

    def __init__(self, name: str, cells: pa.ChunkedArray, kind: Any, line_of: Callable[[int], int]) -> None:
        encoded = cells.combine_chunks().dictionary_encode()
        self.name, self.kind, self._line_of = name, kind, line_of
        self._cells, self._codes = encoded.dictionary, encoded.indices.to_numpy()

    def _matching(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self._cells, pattern).to_numpy(zero_copy_only=False)

    @cached_property
    def _missing(self) -> np.ndarray:
        return self._matching(f"(?i)^({'|'.join(map(re.escape, MISSING))})$")

    @cached_property
    def fits(self) -> dict[str, np.ndarray]:
        """For each decimal mark, the cells that are numbers with it."""
        return {mark: self._matching(pattern) for mark, pattern in _NUMBERS.items()}

    @cached_property
    def is_numeric(self) -> bool:
        """Whether it is meant to be numbers, though some cells may be at fault."""
        if self.kind:
            return self.kind is not str
        counts = np.bincount(self._codes) * ~self._missing
        numbers = self.fits["."] | self.fits[","]
        others = ~numbers & ~self._missing
        if 2 * counts[numbers].sum() <= counts.sum():
            if 2 * counts[amounts := self._matching(_AMOUNT)].sum() > counts.sum():
                _log.warning("%s", self.fault(amounts, "has a unit, so the column is text"))
            return not counts.any()
        whole = self._matching("^[-+]?[0-9]+$")
        if self._matching(_PADDED).any() or any(abs(int(c[:30])) >= 2**63 for c in self._long(whole)):
            return False
        if others.any() and not (numbers & ~whole).any() and self._matching(_CODE)[others].all():
            return False
        if counts[others].sum() > max(2, 0.1 * counts.sum()):  # too many for slips, as in the sizes 38, 40, M and L
            _log.warning("%s", self.fault(others, "is not a number, so the column is text"))
            return False
        return True

    def _long(self, among: np.ndarray) -> list[str]:
        return self._cells.filter(among & (pc.binary_length(self._cells).to_numpy() > 18)).to_pylist()

    def marks(self) -> set[str]:
        """The decimal marks that some cell shows it to use."""
        return {mark for mark, other in (".,", ",.") if (self.fits[mark] & ~self.fits[other]).any()}

    def has_commas(self) -> bool:
        return bool(self._matching(",").any())

    def fault(self, among: np.ndarray, what: str) -> FormatError:
        code = int(among.argmax())
        line = self._line_of(int((self._codes == code).argmax()))
        return FormatError(f"line {line}: {self._cells[code].as_py()[:80]!r} in the column {self.name!r} {what}")

    def text(self) -> np.ndarray:
        if not self.kind and self._matching("(?i)^(true|false)$").all():
            return self._matching("(?i)^true$")[self._codes]
        if (rounded := self._matching(r"^[1-9][.,][0-9]+E\+[0-9]+$")).any():
            _log.warning("%s", self.fault(rounded, "may be an id that a spreadsheet has rounded"))
        if (floats := self._matching(r"^[0-9]+\.0$")).any() and (floats | self._missing).all():
            _log.warning("%s", self.fault(floats, "may be an id that was saved as a float; 7.0 as text is not 7"))
        # macOS stores an accent as a character of its own, which would make another id.
        return np.array([unicodedata.normalize("NFC", cell) for cell in self._cells.to_pylist()], object)[self._codes]

    def numbers(self, mark: str | None) -> np.ndarray:
        if mark is None and (doubtful := self.fits["."] & self.fits[","] & self._matching("[.,]")).any():
            raise self.fault(doubtful, 'may have decimals or thousands; give decimal="." or decimal=","')
        mark = mark or "."
        if (wrong := ~self.fits[mark] & ~self._missing).any():
            other = f" with the decimal mark {mark!r}" if is_number(self._cells[int(wrong.argmax())].as_py()) else ""
            way_out = "" if self.kind else f", or read the column as text with columns={{{self.name!r}: str, ...}}"
            raise self.fault(wrong, f"is not a number{other}. Mend it{way_out}")
        plain = pc.replace_substring_regex(self._cells, f"^[+]|{_GROUPING[mark]}", "")
        plain = pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")
        is_whole = pc.match_substring_regex(plain, "^-?[0-9]+$").to_numpy(zero_copy_only=False)
        if self.kind is not float and (is_whole & ~self._missing).all():
            return plain.cast(pa.int64()).to_numpy()[self._codes]
        values = pc.if_else(self._missing, "nan", plain).cast(pa.float64()).to_numpy()
        if self.kind is int and (broken := ~(np.abs(values) < 2**53) | (values != np.round(values))).any():
            raise self.fault(broken, "is not a whole number")
        if not self.kind and (rounded := is_whole & (np.abs(values) >= 2**53)).any():
            raise self.fault(rounded, "would lose digits beside cells that are missing or not whole; read it as str")
        return values.astype(self.kind or float)[self._codes]


def without_totals(columns: Sequence[pa.ChunkedArray], line_of: Callable[[int], int]) -> Sequence[pa.ChunkedArray]:
    """A spreadsheet's last row is left out if it calls itself a total, and a number in it is the sum of those above."""
    label = next(filter(None, (cells[-1].as_py() for cells in columns)))
    for cells, mark in product(columns, ".,") if _TOTAL.fullmatch(label) else ():
        with suppress(FormatError):
            values = Column("", cells, float, lambda row: row).numbers(mark)
            if len(values) > 2 and np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3):
                _log.warning("line %d, %r, was left out as a row of totals", line_of(len(values) - 1), label)
                return [cells[:-1] for cells in columns]
    return columns


def typed(columns: Mapping[str, Column], decimal: str | None, separator: str) -> dict[str, np.ndarray]:
    """A column whose own cells do not show the decimal mark goes by the others."""
    shown = {name: column.marks() for name, column in columns.items() if column.is_numeric}
    in_file = set().union(*shown.values())

    def mark(name: str) -> str | None:
        if decimal or len(shown[name]) == 2:
            return decimal or max(".,", key=lambda each: columns[name].fits[each].sum())
        if len(in_file) == 1:
            return min(in_file)
        # Files with decimal commas use semicolons, so elsewhere 1.234 is what it seems. "1,234" is in doubt anywhere.
        usual = "." if separator != ";" and not columns[name].has_commas() else None
        return min(shown[name], default=usual)

    return {name: column.numbers(mark(name)) if name in shown else column.text() for name, column in columns.items()}
