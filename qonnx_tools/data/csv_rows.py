"""The rows of a CSV file, and their cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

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
