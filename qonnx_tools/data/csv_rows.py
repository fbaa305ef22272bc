"""The rows of a CSV file, and which of them are titles, comments and the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from qonnx_tools.data.csv_numbers import looks_numeric
from qonnx_tools.errors import QonnxError

HEAD_LINES = 64
"""The layout of a file is told from this many lines."""


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells, without the empty ones that spreadsheets leave at the end."""
        count = len(self.cells)
        while not self.cells[count - 1].strip():
            count -= 1
        return count

    @property
    def is_comment(self) -> bool:
        """Not so a spreadsheet's `#N/A` or `#DIV/0!`, which stands for a value."""
        return re.match(r"#(?!N/A|[A-Z/0]+[!?])", self.cells[0]) is not None


def read_rows(lines: Iterator[str], delimiter: str | None, place: str) -> Iterator[Row]:
    """The rows that hold anything."""
    head = list(islice(lines, HEAD_LINES))
    delimiter = delimiter or _usual_delimiter(head)
    text: Iterable[str] = chain(head, lines)
    if delimiter == " ":  # Spaces at the ends of a line would make empty cells.
        text = map(str.strip, text)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise QonnxError(f"{place}:{reader.line_num}: not CSV: {error}.") from error


def _usual_delimiter(lines: list[str]) -> str:
    """The first of the usual ones that most lines hold outside quotes."""
    unquoted = [re.sub(r'"[^"]*"', "0", line).strip() for line in lines if line.strip() and not line.startswith("#")]
    # The comma comes late, as it may be a decimal mark between the others.
    for mark in ";\t|,":
        if 2 * sum(mark in line for line in unquoted) > len(unquoted):
            return mark
    return " " if unquoted and len(unquoted[-1].split()) > 1 else ","


def usual_width(rows: list[Row]) -> int:
    """In a tie, that of the last rows, as titles come first."""
    widths = Counter(row.width for row in reversed(rows))
    return max(widths, key=widths.__getitem__)


def split_header(rows: list[Row], has_header: bool | None, place: str) -> tuple[list[str], list[Row]]:
    """The column names, if any, and the rows of data. Titles above them are dropped."""
    if not any(looks_numeric(cell) for row in rows for cell in row.cells):
        raise QonnxError(f'{place}: holds no rows of numbers. If it should, say what parts them with "delimiter".')
    width = usual_width(rows)
    while len(rows) > 1 and _is_title(rows[0], width):
        rows = rows[1:]
    names = [cell.strip().removeprefix("#").strip() for cell in rows[0].cells[:width]]
    if has_header is None:
        has_header = _is_header(names, f"{place}:{rows[0].line}")
    if not has_header:
        return [], rows
    if len(rows) == 1:
        raise QonnxError(f"{place}: holds no rows of numbers.")
    return names, rows[1:]


def _is_header(names: list[str], place: str) -> bool:
    numbers = [name for name in names if looks_numeric(name)]
    # What pandas writes for columns that have no names.
    counts_from_zero = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    if counts_from_zero and len(numbers) == len(names):
        raise QonnxError(f'{place}: 0, 1, 2... may be column names or data. Set "header" to true or false.')
    return counts_from_zero or not numbers


def _is_title(row: Row, width: int) -> bool:
    """Text with too few cells to be a header. A row that starts with a number is data, however short."""
    if row.is_comment:
        return row.width != width
    short = row.width < width and sum(map(looks_numeric, row.cells)) <= 1
    return short and not looks_numeric(row.cells[0])
