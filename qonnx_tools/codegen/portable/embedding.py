"""Copying the rows of an embedding."""

from functools import cached_property

from qonnx_tools.codegen.kernel import implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import CALL
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program.ops import Embed
from qonnx_tools.targets import Work


@implements(Embed)
class PortableEmbed(Portable[Embed]):
    title = "embedding"
    template = """
        % set rows, width = op.table.shape
        for (int32_t i = 0; i < {{x.size}}; i++) {
            int32_t row = {{centred(x, "x[i]")}};
            if (row < 0) row += {{rows}};
            row = row < 0 ? 0 : row >= {{rows}} ? {{rows - 1}} : row;
            for (int32_t n = 0; n < {{width}}; n++) *y++ = table[row * {{width}} + n];
        }
    """

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"table": self.op.output.encoding.saturate(self.op.table).ravel()}

    @property
    def work(self) -> Work:
        index = Work(loads=1, selects=3, multiplies=1) + CALL  # Compilers call memcpy for a row.
        return index * self.op.inputs[0].size + Work(word_copies=self.op.output.nbytes / 4)
