"""CSV files as samples of one input, or of an input for each column."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from qonnx_tools.data.csv_columns import Header, select_columns
from qonnx_tools.data.csv_header import split_header
from qonnx_tools.data.csv_numbers import NumberFormat, is_missing, looks_numeric
from qonnx_tools.data.csv_rows import HEAD_LINES, Row, read_rows, usual_width
from qonnx_tools.data.inputs import Input, column_inputs, only_input
from qonnx_tools.data.samples import Columns
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import LABELS, RECORDINGS, InMemory, OneColumn, Scratch, Spool, Stored, Table
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array


def read_csv(
    path: Path, inputs: Sequence[Input], source: DataSource, scratch: Scratch, expected: Columns | None
) -> Table:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = read_rows(file, source.delimiter, str(path))
            return _as_table(rows, inputs, source, str(path), scratch, expected)
    except UnicodeDecodeError as error:
        raise QonnxError(f'{path}: not UTF-8 text. Save it as "CSV UTF-8".') from error


def _as_table(
    rows: Iterator[Row],
    inputs: Sequence[Input],
    source: DataSource,
    place: str,
    scratch: Scratch,
    expected: Columns | None,
) -> Table:
    names, head = split_header(list(islice(rows, HEAD_LINES)), source.header, place)
    width = usual_width(head)
    header = Header(names[:width], width, place)
    columns = select_columns(header, inputs, source, expected)
    fed = column_inputs(inputs) or [only_input(inputs, place)]
    numeric = [*columns.values, *columns.answers]
    texts = [row.cells[column] for row in head for column in numeric if column < len(row.cells)]
    numbers = NumberFormat.of(texts, source.decimal)
    values = Spool((len(columns.values),), np.float64, scratch)
    answer_columns = [] if source.labels is False else columns.answers
    answers: list[Row] = []
    recordings: list[str] = []
    for row in chain(head, rows):
        if row.is_comment:
            continue
        here = f"{place}:{row.line}"
        if len(row.cells) < width or row.width > width:
            raise QonnxError(f"{here}: has {row.width} values, but other rows have {width}.")
        parsed = numbers.parse([row.cells[column] for column in columns.values], here)
        if not (source.skip_non_finite or _is_complete(parsed, fed)):
            raise QonnxError(f'{here}: a value is missing, NaN or infinite. Mend it, or set "skip_non_finite".')
        values.extend(parsed[None])
        if answer_columns:
            answers.append(Row(row.line, [_filled(row, column, header) for column in answer_columns]))
        if columns.recordings is not None:
            recordings.append(_filled(row, columns.recordings, header))
    arrays: dict[str, Stored] = {fed[0].name: values}
    if len(fed) > 1:
        arrays = {source.keys.get(each.name, each.name): OneColumn(values, index) for index, each in enumerate(fed)}
    if answers:
        arrays[LABELS] = InMemory(_parse_answers(answers, numbers, source, place))
    if recordings:
        arrays[RECORDINGS] = InMemory(np.array(recordings))
    names_read = header.names_of(columns.values)
    return Table(
        place,
        arrays,
        flat_rows=True,
        answer_key=LABELS if answers else None,
        answer_names=header.names_of(answer_columns),
        columns=Columns(names_read, place) if names_read else None,
        unread_columns=(*header.names_of(columns.unmatched), *names[width:]),
    )


def _is_complete(row: Array, fed: Sequence[Input]) -> bool:
    """Apart from values that the model can do without."""
    if np.isfinite(row).all():
        return True
    parts = zip(fed, np.split(row, len(fed)), strict=True)
    return all(np.isfinite(wanted.without_missing(part)).all() for wanted, part in parts)


def _filled(row: Row, column: int, header: Header) -> str:
    cell = row.cells[column].strip()
    if not cell:
        (name,) = header.names_of([column]) or (str(column),)
        raise QonnxError(f'{header.place}:{row.line}: the column "{name}" is empty. Fill it in, or remove the row.')
    return cell


def _parse_answers(rows: list[Row], numbers: NumberFormat, source: DataSource, place: str) -> Array:
    """Numbers, unless they are names of classes. Among numbers `None` is a missing one, and among names a name."""
    cells = [cell for row in rows for cell in row.cells]
    texts = [cell for cell in cells if not looks_numeric(cell)]
    are_names = len(texts) == len(cells) or not all(map(is_missing, texts)) or {*cells} <= {*source.classes}
    if are_names and not source.targets:
        return np.array(cells)
    return np.array([numbers.parse(row.cells, f"{place}:{row.line}") for row in rows])
