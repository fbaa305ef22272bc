"""CSV files as samples of one input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from qonnx_tools.data.csv_numbers import NumberFormat, looks_numeric
from qonnx_tools.data.csv_rows import HEAD_LINES, Row, read_rows, split_header, usual_width
from qonnx_tools.data.inputs import Input, only_input
from qonnx_tools.data.keys import find_name, label_key
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, RECORDINGS, InMemory, Scratch, Spool, Stored, Table
from qonnx_tools.errors import QonnxError, did_you_mean


@dataclass(frozen=True)
class _Columns:
    values: list[int]
    notes: dict[str, int]
    """The columns of the labels and recordings."""


def read_csv(path: Path, inputs: Sequence[Input], source: DataSource, scratch: Scratch) -> Table:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = read_rows(file, source.delimiter, str(path))
            return _as_table(rows, inputs, source, str(path), scratch)
    except UnicodeDecodeError as error:
        raise QonnxError(f'{path}: not UTF-8 text. Save it as "CSV UTF-8".') from error


def _as_table(rows: Iterator[Row], inputs: Sequence[Input], source: DataSource, place: str, scratch: Scratch) -> Table:
    header, head = split_header(list(islice(rows, HEAD_LINES)), source.header, place)
    width = usual_width(head)
    columns = _choose_columns(header, width, inputs, source, place)
    texts = [row.cells[column] for row in head for column in columns.values if column < len(row.cells)]
    numbers = NumberFormat.of(texts, source.decimal)
    values = Spool((len(columns.values),), np.float64, scratch)
    notes: dict[str, list[str]] = {key: [] for key in columns.notes}
    for row in chain(head, rows):
        if row.is_comment:
            continue
        here = f"{place}:{row.line}"
        if len(row.cells) < width or row.width > width:
            raise QonnxError(f"{here}: has {row.width} values, but other rows have {width}.")
        parsed = numbers.parse([row.cells[column] for column in columns.values], here)
        if not (source.skip_non_finite or np.isfinite(parsed).all()):
            raise QonnxError(f'{here}: a value is missing, NaN or infinite. Mend it, or set "skip_non_finite".')
        values.extend(parsed[None])
        for key, column in columns.notes.items():
            note = row.cells[column].strip()
            if not note:
                raise QonnxError(f"{here}: the {key} column is empty. Fill it in, or remove the row.")
            notes[key].append(note)
    arrays: dict[str, Stored] = {only_input(inputs, place).name: values}
    for key, names in notes.items():
        numeric = all(map(looks_numeric, names))
        stored_as = source.labels if key == LABELS and isinstance(source.labels, str) else key
        arrays[stored_as] = InMemory(numbers.parse(names, place) if numeric else np.array(names))
    names_read = tuple(header[column].casefold() for column in columns.values if column < len(header))
    return Table(place, arrays, flat_rows=True, columns=names_read)


def _choose_columns(header: list[str], width: int, inputs: Sequence[Input], source: DataSource, place: str) -> _Columns:
    def position(column: str | int) -> int:
        if isinstance(column, int):
            if not -width <= column < width:
                raise QonnxError(f"{place}: has no column {column}: its {width} columns count from 0.")
            return column % width
        name = find_name(column, header)
        if name is None:
            advice = did_you_mean(column, header) if header else "It has no header, so give a position."
            raise QonnxError(f'{place}: has no column "{column}". {advice}')
        return header.index(name)

    # A column "y" is more often an axis of a sensor than a label.
    unused = [name for name in header if name not in source.columns and name.lower() != "y"]
    labels = source.labels
    if labels is None:
        # The empty name stands for the input's data, which a lone name would be taken for.
        labels = label_key([*unused, ""], inputs, source, place)
    recordings = find_name(RECORDINGS, header) or find_name("recording", header)
    notes = {key: position(name) for key, name in ((LABELS, labels), (RECORDINGS, recordings)) if name is not None}
    if source.columns:
        return _Columns([position(column) for column in source.columns], notes)
    skipped = set(notes.values())
    if header and not header[0]:  # The row index that pandas writes.
        skipped.add(0)
    return _Columns([column for column in range(width) if column not in skipped], notes)
