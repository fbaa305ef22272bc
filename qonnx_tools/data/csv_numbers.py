"""Numbers as CSV files spell them. A spelling with two readings is refused, never guessed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

_NUMERIC = re.compile(r"\s*[-+\N{MINUS SIGN}]?([.,]?\d[\d.,]*(e[-+]?\d+)?|nan|inf(inity)?)\s*", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+\s*")
_GROUPED = {
    ".": re.compile(r"\s*[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([,'\s]\d{3})+(?P<fraction>\.\d+)?\s*"),
    ",": re.compile(r"\s*[-+\N{MINUS SIGN}]?[1-9]\d{0,2}([.'\s]\d{3})+(?P<fraction>,\d+)?\s*"),
}
"""Numbers with thousands separators, by their decimal mark. One that has a fraction too has only one reading."""
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")


def looks_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell) is not None or any(form.fullmatch(cell) for form in _GROUPED.values())


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


@dataclass(frozen=True)
class NumberFormat:
    decimal: str
    is_grouped: bool = False
    """Whether the file has shown how it separates thousands."""

    @classmethod
    def of(cls, cells: Sequence[str], stated: str | None) -> Self:
        """The decimal mark is a comma if some number has one that cannot group thousands, and none has a point."""
        for decimal, form in _GROUPED.items():
            if stated in (None, decimal) and any(found["fraction"] for found in map(form.fullmatch, cells) if found):
                return cls(decimal, is_grouped=True)
        if stated:
            return cls(stated)
        numbers = [cell for cell in cells if ("," in cell or "." in cell) and looks_numeric(cell)]
        commas = not any("." in cell for cell in numbers) and not all(map(_MAYBE_THOUSANDS.fullmatch, numbers))
        return cls("," if commas else ".")

    def parse(self, cells: Sequence[str], place: str) -> Array:
        """Missing values become NaN, to be reported or skipped like any other."""
        if self.decimal == ".":
            try:
                return np.array(cells, np.float64)
            except ValueError:
                pass  # Cell by cell, it is either read or named.
        return np.array([self._parse_cell(cell.strip(), place) for cell in cells])

    def _parse_cell(self, cell: str, place: str) -> float:
        if is_missing(cell):
            return np.nan
        if self.is_grouped and _GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(rf"(?!{re.escape(self.decimal)})[.,'\s]", "", cell)
        other_mark = "." if self.decimal == "," else ","
        if looks_numeric(cell) and (other_mark in cell or cell.count(self.decimal) > 1):
            raise QonnxError(
                f'{place}: "{cell}" is not a number with the decimal mark "{self.decimal}". '
                'Remove thousands separators, or set "decimal".'
            )
        try:
            return float(cell.replace(self.decimal, ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            raise QonnxError(
                f'{place}: "{cell}" is not a number. Correct it, name its column with "labels", leave that out of '
                '"columns", or set "header" if the row holds names.'
            ) from None
