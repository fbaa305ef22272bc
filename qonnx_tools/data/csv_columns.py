"""Which columns of a CSV file feed the model, and in which order."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from qonnx_tools.data.csv_header import counts_columns
from qonnx_tools.data.inputs import Input, column_inputs
from qonnx_tools.data.keys import find_input, find_name, plain_name, usual_answer_key
from qonnx_tools.data.samples import Columns
from qonnx_tools.data.source import DataSource
from qonnx_tools.data.tables import RECORDINGS
from qonnx_tools.errors import QonnxError, did_you_mean, some_of


@dataclass(frozen=True)
class Header:
    names: list[str]
    """Empty if the file has none."""
    width: int
    place: str

    def position(self, column: str | int) -> int:
        if isinstance(column, int):
            if not -self.width <= column < self.width:
                raise QonnxError(f"{self.place}: has no column {column}: its {self.width} columns count from 0.")
            return column % self.width
        name = find_name(column, self.names)
        if name is None:
            advice = did_you_mean(column, self.names) if self.names else "It has no header, so give a position."
            raise QonnxError(f'{self.place}: has no column "{column}". {advice}')
        if self.names.count(name) > 1:
            raise QonnxError(f'{self.place}: several columns are called "{name}". Rename them, or give positions.')
        return self.names.index(name)

    def names_of(self, positions: Sequence[int]) -> tuple[str, ...]:
        """Empty for columns that are only numbered, as that says nothing of what they hold."""
        names = [self.names[position] for position in positions if position < len(self.names)]
        return () if counts_columns(names) else tuple(names)


@dataclass(frozen=True)
class Selection:
    """Positions of columns."""

    values: list[int]
    answers: list[int]
    """Of the labels or the targets."""
    recordings: int | None
    unmatched: list[int]
    """Those that are left out because other data lacks them."""


def select_columns(header: Header, inputs: Sequence[Input], source: DataSource, expected: Columns | None) -> Selection:
    named = _named_by_inputs(header, inputs, source)
    features = [*source.columns, *named, *(expected.names if expected else ())]
    # A column "y" is more often an axis of a sensor than a label.
    unused = [name for name in header.names if name not in features and name.lower() != "y"]
    guessed = usual_answer_key(unused, inputs, source)
    answers = [header.position(column) for column in source.answer_keys or ([guessed] if guessed else [])]
    recordings_name = find_name(RECORDINGS, header.names) or find_name("recording", header.names)
    recordings = header.position(recordings_name) if recordings_name else None
    if named:
        return Selection(list(map(header.position, named)), answers, recordings, unmatched=[])
    if source.columns:
        values = [header.position(column) for column in source.columns]
    else:
        skipped = {*answers, recordings}
        if header.names and not header.names[0]:  # The row index that pandas writes.
            skipped.add(0)
        values = [column for column in range(header.width) if column not in skipped]
    matched = _in_expected_order(values, header, expected, is_stated=bool(source.columns)) if expected else values
    return Selection(matched, answers, recordings, unmatched=sorted({*values} - {*matched}))


def _named_by_inputs(header: Header, inputs: Sequence[Input], source: DataSource) -> list[str | int]:
    """The column of each of the `column_inputs`."""
    fed = column_inputs(inputs)
    if len(fed) == 1 and (source.columns or find_input(fed[0], header.names, source) is None):
        return []  # Like any lone input, it takes what the file has.
    if fed and source.columns:
        if len(source.columns) != len(fed):
            raise QonnxError(f'{header.place}: "columns" must list one column for each of the {len(fed)} inputs.')
        return list(source.columns)
    named: list[str | int] = []
    for wanted in fed:
        if (name := find_input(wanted, header.names, source)) is None:
            raise QonnxError(
                f'{header.place}: has no column for the input "{wanted.name}". Name a column after each input, or list'
                ' them in the order of the inputs with "columns".'
            )
        named.append(name)
    return named


def _in_expected_order(values: list[int], header: Header, expected: Columns, is_stated: bool) -> list[int]:
    names = list(map(plain_name, header.names_of(values)))
    wanted = list(map(plain_name, expected.names))
    if not names or names == wanted:
        return values
    if is_stated:
        if sorted(names) == sorted(wanted):
            raise QonnxError(
                f'{header.place}: "columns" reads its columns in another order than those of {expected.place}.'
                f" Set `columns: {json.dumps(expected.names, ensure_ascii=False)}`."
            )
        return values
    if missing := [name for name in expected.names if plain_name(name) not in names]:
        raise QonnxError(
            f"{header.place}: lacks columns that {expected.place} has: {some_of(missing)}. Give the columns the same"
            ' names in both, or list those to read, in the order of the input, with "columns".'
        )
    if len(set(wanted)) < len(wanted):
        raise QonnxError(
            f"{expected.place}: several columns have one name, so those of {header.place} cannot be matched to them."
            " Rename them."
        )
    return [header.position(name) for name in expected.names]
