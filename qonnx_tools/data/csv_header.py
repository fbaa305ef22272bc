"""Which of a CSV file's first rows are titles, the header and data."""

from collections.abc import Sequence

import numpy as np

from qonnx_tools.data.csv_numbers import is_missing, looks_numeric
from qonnx_tools.data.csv_rows import Row, usual_width
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array

# With fewer numbers than these, one of a thousand files of noise would start with such a row by chance.
_LEAST_COUNTED = 3
_LEAST_EVENLY_SPACED = 5
_LEAST_ORDERED = 9
_LEAST_ROWS_FOR_A_RANGE = 8


def split_header(rows: list[Row], has_header: bool | None, place: str) -> tuple[list[str], list[Row]]:
    """The column names, if any, and the rows of data. Titles above them and units below them are dropped."""
    if not any(looks_numeric(cell) for row in rows for cell in row.cells):
        raise QonnxError(f'{place}: holds no rows of numbers. If it should, say what parts them with "delimiter".')
    width = usual_width(rows)
    while len(rows) > 1 and _is_title(rows[0], width):
        rows = rows[1:]
    names = [cell.strip().removeprefix("#").strip() for cell in rows[0].cells[: max(width, rows[0].width)]]
    if has_header is None:
        has_header = len(names) >= width and _is_header(names[:width], rows[1:], f"{place}:{rows[0].line}")
    if not has_header:
        return [], rows
    data = rows[2:] if len(rows) > 1 and _holds_units(rows[1]) else rows[1:]
    if not data:
        raise QonnxError(f"{place}: holds no rows of numbers.")
    return names, data


def counts_columns(names: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2... or 1, 2, 3..., as pandas and spreadsheets call columns that have no names."""
    return any(list(names) == [str(first + index) for index in range(len(names))] for first in (0, 1))


def _is_title(row: Row, width: int) -> bool:
    """Text with too few cells to be a header. A row that starts with a number is data, however short."""
    if row.is_comment:
        return row.width != width
    short = row.width < width and sum(map(looks_numeric, row.cells)) <= 1
    return short and not looks_numeric(row.cells[0])


def _holds_units(row: Row) -> bool:
    """A row of data whose values are missing may have no numbers either, but it has hardly more text than its label."""
    texts = [cell for cell in row.cells if not is_missing(cell) and not cell.startswith("#")]
    return len(texts) > 1 and not any(map(looks_numeric, row.cells))


def _is_header(names: list[str], below: list[Row], place: str) -> bool:
    """Numbers that could be names are never taken for either without being asked."""
    columns = [column for column, name in enumerate(names) if looks_numeric(name)]
    if not columns:
        return True
    numbers = [names[column] for column in columns]
    has_text = len(numbers) < len(names)
    counts_from_zero = len(numbers) >= _LEAST_COUNTED and numbers[0] == "0" and counts_columns(numbers)
    if counts_from_zero and has_text:
        return True
    rows = [_rough_values([row.cells[column] for column in columns]) for row in below if len(row.cells) >= len(names)]
    others = np.reshape([row for row in rows if np.isfinite(row).all()], (-1, len(columns)))
    if counts_from_zero or (len(others) and _is_axis(numbers, others, has_text)):
        shown = ", ".join(numbers[:_LEAST_COUNTED])
        raise QonnxError(f'{place}: {shown}... may be column names or data. Set "header" to true or false.')
    return False


def _is_axis(numbers: list[str], others: Array, has_text: bool) -> bool:
    """Whether a row runs as positions, times or wavelengths do, and unlike the rows below it."""
    first = _rough_values(numbers)
    count = len(first)
    if count < 2 or not np.isfinite(first).all() or not _is_ordered(first):
        return False
    is_counted = counts_columns(numbers)
    if count < _LEAST_COUNTED:
        return is_counted and not has_text and not (others == np.round(others)).all(axis=1).any()
    if (is_counted or count >= _LEAST_EVENLY_SPACED) and _is_evenly_spaced(first):
        return 2 * sum(map(_is_evenly_spaced, others)) < len(others)
    if count >= _LEAST_ORDERED and not any(map(_is_ordered, others)):
        return True
    span = np.ptp(others, axis=0)
    stands_apart = (first < others.min(axis=0) - span) | (first > others.max(axis=0) + span)
    return len(others) >= _LEAST_ROWS_FOR_A_RANGE and bool(stands_apart.all())


def _rough_values(cells: Sequence[str]) -> Array:
    """Before the decimal mark is known. NaN if some cell is no number."""
    try:
        return np.array([cell.replace(",", ".") for cell in cells], np.float64)
    except ValueError:
        return np.full(len(cells), np.nan)


def _is_ordered(row: Array) -> bool:
    steps = np.diff(row)
    return bool((steps > 0).all() or (steps < 0).all())


def _is_evenly_spaced(row: Array) -> bool:
    steps = np.diff(row)
    return _is_ordered(row) and bool(np.allclose(steps, steps[0], atol=0))
