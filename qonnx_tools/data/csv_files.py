"""CSV files as samples of one input."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from qonnx_tools.data.csv_numbers import NumberFormat, looks_numeric
from qonnx_tools.data.inputs import Input, only_input
from qonnx_tools.data.keys import find_name, label_key
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, RECORDINGS, InMemory, Scratch, Spool, Stored, Table
from qonnx_tools.errors import QonnxError, did_you_mean

_HEAD_LINES = 64
"""The layout of a file is told from this many lines."""

_Row = tuple[int, list[str]]
"""A line number, and the cells there."""


@dataclass(frozen=True)
class _Columns:
    values: list[int]
    notes: dict[str, int]
    """The columns of the labels and recordings."""


def read_csv(path: Path, inputs: Sequence[Input], source: DataSource, scratch: Scratch) -> Table:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            return _read_rows(_rows(file, source.delimiter, str(path)), inputs, source, str(path), scratch)
    except UnicodeDecodeError as error:
        raise QonnxError(f'{path}: not UTF-8 text. Save it as "CSV UTF-8".') from error


def _rows(lines: Iterator[str], delimiter: str | None, place: str) -> Iterator[_Row]:
    """The rows that hold anything."""
    head = list(islice(lines, _HEAD_LINES))
    delimiter = delimiter or _usual_delimiter(head)
    text: Iterable[str] = chain(head, lines)
    reader = csv.reader(map(str.strip, text) if delimiter == " " else text, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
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


def _read_rows(
    rows: Iterator[_Row], inputs: Sequence[Input], source: DataSource, place: str, scratch: Scratch
) -> Table:
    header, head = _split_header(list(islice(rows, _HEAD_LINES)), source, place)
    width = _usual_width(head)
    columns = _choose_columns(header, width, inputs, source, place)
    texts = [cells[column] for _, cells in head for column in columns.values if column < len(cells)]
    numbers = NumberFormat.of(texts, source.decimal)
    values = Spool((len(columns.values),), np.float64, scratch)
    notes: dict[str, list[str]] = {key: [] for key in columns.notes}
    for line, cells in chain(head, rows):
        if _is_comment(cells):
            continue
        if len(cells) < width or _width(cells) > width:
            raise QonnxError(f"{place}:{line}: has {_width(cells)} values, but other rows have {width}.")
        row = numbers.parse([cells[column] for column in columns.values], f"{place}:{line}")
        if not (source.skip_non_finite or np.isfinite(row).all()):
            raise QonnxError(f'{place}:{line}: a value is missing, NaN or infinite. Mend it, or set "skip_non_finite".')
        values.extend(row[None])
        for key, column in columns.notes.items():
            if not cells[column].strip():
                raise QonnxError(f"{place}:{line}: the {key} column is empty. Fill it in, or remove the row.")
            notes[key].append(cells[column].strip())
    arrays: dict[str, Stored] = {only_input(inputs, place).name: values}
    for key, names in notes.items():
        numeric = all(map(looks_numeric, names))
        stored_as = source.labels if key == LABELS and isinstance(source.labels, str) else key
        arrays[stored_as] = InMemory(numbers.parse(names, place) if numeric else np.array(names))
    names_read = tuple(header[column].casefold() for column in columns.values if column < len(header))
    return Table(place, arrays, flat_rows=True, columns=names_read)


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones that spreadsheets leave at the end."""
    return next(count for count in range(len(cells), 0, -1) if cells[count - 1].strip())


def _usual_width(rows: list[_Row]) -> int:
    return Counter(_width(cells) for _, cells in reversed(rows)).most_common(1)[0][0]


def _split_header(rows: list[_Row], source: DataSource, place: str) -> tuple[list[str], list[_Row]]:
    """The column names, if any, and the rows of data. Titles above them are dropped."""
    if not any(looks_numeric(cell) for _, cells in rows for cell in cells):
        raise QonnxError(f'{place}: holds no rows of numbers. If it should, say what parts them with "delimiter".')
    width = _usual_width(rows)
    start = next((index for index, (_, cells) in enumerate(rows) if not _is_title(cells, width)), len(rows) - 1)
    line, first = rows[start]
    names = [cell.strip().removeprefix("#").strip() for cell in first[:width]]
    # What pandas writes for columns that have no names.
    numbered = [name for name in names if looks_numeric(name)]
    counting = len(numbered) > 2 and numbered == list(map(str, range(len(numbered))))
    if counting and source.header is None and len(numbered) == len(names):
        raise QonnxError(f'{place}:{line}: 0, 1, 2... may be column names or data. Set "header" to true or false.')
    header = source.header if source.header is not None else counting or not numbered
    if not (data := rows[start + header :]):
        raise QonnxError(f"{place}: holds no rows of numbers.")
    return names if header else [], data


def _is_title(cells: list[str], width: int) -> bool:
    """Text with too few cells to be a header. A row that starts with a number is data, however short."""
    if _is_comment(cells):
        return _width(cells) != width
    short = _width(cells) < width and sum(map(looks_numeric, cells)) <= 1
    return short and not looks_numeric(cells[0])


def _is_comment(cells: list[str]) -> bool:
    """Not so a spreadsheet's `#N/A` or `#DIV/0!`, which stands for a value."""
    return re.match(r"#(?!N/A|[A-Z/0]+[!?])", cells[0]) is not None


def _choose_columns(header: list[str], width: int, inputs: Sequence[Input], source: DataSource, place: str) -> _Columns:
    def position(column: str | int) -> int:
        if isinstance(column, int):
            if not -width <= column < width:
                raise QonnxError(f"{place}: has no column {column}: its {width} columns count from 0.")
            return column % width
        if (name := find_name(column, header)) is None:
            advice = did_you_mean(column, header) if header else "It has no header, so give a position."
            raise QonnxError(f'{place}: has no column "{column}". {advice}')
        return header.index(name)

    # A column "y" is more often an axis of a sensor than a label.
    unused = [name for name in header if name not in source.columns and name.lower() != "y"]
    labels = source.labels if source.labels is not None else label_key([*unused, ""], inputs, source, place)
    recordings = find_name(RECORDINGS, header) or find_name("recording", header)
    notes = {key: position(name) for key, name in ((LABELS, labels), (RECORDINGS, recordings)) if name is not None}
    # A first column with no name is the row index that pandas writes.
    skipped = {*notes.values(), *([0] if header[:1] == [""] else [])}
    values = [position(column) for column in source.columns] or [i for i in range(width) if i not in skipped]
    return _Columns(values, notes)
