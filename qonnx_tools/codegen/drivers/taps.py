"""Where the taps of a window lie, for the microkernels that read them from the image in place."""

from typing import NamedTuple, Self

from qonnx_tools.codegen.drivers.geometry import Image


class TapGrid(NamedTuple):
    """Steps are in bytes."""

    rows: int
    columns: int
    row_step: int
    column_step: int

    @classmethod
    def of(cls, image: Image, rows: int, columns: int) -> Self:
        """For a window with so many inside the image. Evenly spaced taps, as in a global pool, are one long row."""
        row_step = image.window.dilation[0] * image.row_bytes
        column_step = image.window.dilation[1] * image.pixel_bytes
        if row_step == columns * column_step:
            return cls(1, rows * columns, row_step, column_step)
        return cls(rows, columns, row_step, column_step)

    @property
    def offsets(self) -> list[int]:
        """Of each tap from the first, row by row."""
        columns = range(self.columns)
        return [row * self.row_step + column * self.column_step for row in range(self.rows) for column in columns]
