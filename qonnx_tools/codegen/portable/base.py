"""What the portable kernels share: a function specialized to the op's shapes, which takes its tables as arguments."""

import textwrap
from abc import abstractmethod
from functools import cached_property, partial
from typing import Any, ClassVar

from qonnx_tools.codegen.emit.unit import TranslationUnit, c_type, float_literal, render
from qonnx_tools.codegen.kernel import Call, Cost, Kernel, Method, OpType, c_hint
from qonnx_tools.codegen.overlap import elementwise_overlap_offset
from qonnx_tools.codegen.portable import expressions
from qonnx_tools.codegen.portable.counts import CALL, ITERATION
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.targets import Traffic, Work, passes_over


class Portable(Kernel[OpType]):
    """The function's parameters are the inputs `x` (or `x0`, `x1`, ...), the output `y`, and the tables."""

    title: ClassVar[str]
    template: ClassVar[str]
    """The body of the function. It sees `op`, `kernel`, `tables`, the helpers of `expressions`, and `values()`.

    `name_of(routine)` adds a routine to the file, and gives its name.
    """

    @property
    def code_bytes(self) -> int:
        """Estimated. The default is that of a typical kernel, and a class attribute will do."""
        return 160

    @property
    def work(self) -> Work:
        """The operations of one call, which each core prices."""
        return Work(operations=self.cycles)

    @property
    def cycles(self) -> float:
        """A rough figure for all cores alike, which a kernel may give in place of `work`."""
        raise QonnxError(f"the kernel {type(self).__name__} needs a `work` or a `cycles` property.")

    @property
    def table_passes(self) -> float:
        """How many times a call reads all of its tables."""
        return 1

    @property
    def scratch(self) -> int:
        """The bytes that it needs. If it needs any, the function has the parameter `scratch` too."""
        return 0

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {}

    def values(self) -> dict[str, Any]:
        return {}

    @property
    def method(self) -> Method:
        return Method(self.title)

    @cached_property
    def cost(self) -> Cost:
        work = self.work + CALL
        table_bytes = sum(table.nbytes for table in self.tables.values())
        code = passes_over(self.code_bytes, work.compiled_bytes / self.code_bytes)
        traffic = Traffic(code=code, constants=passes_over(table_bytes, self.table_passes))
        return Cost.of(self.core, work, traffic, flash=self.code_bytes + table_bytes, scratch=self.scratch)

    def emit(self, unit: TranslationUnit, call: Call) -> str:
        op = self.op
        names = ["x"] if len(op.inputs) == 1 else [f"x{index}" for index in range(len(op.inputs))]
        parameters = [f"const {c_type(x.dtype)} *{name}" for x, name in zip(op.inputs, names, strict=True)]
        parameters.append(f"{c_type(op.output.dtype)} *y")
        parameters += [f"const {c_type(table.dtype)} *{name}" for name, table in self.tables.items()]
        if self.scratch:
            parameters.append("void *scratch")
        body = render(
            self.template,
            op=op,
            kernel=self,
            unit=unit,
            tables=self.tables,
            x=op.inputs[0],
            y=op.output,
            plus=expressions.plus,
            centred=expressions.centred,
            shifted=expressions.shifted,
            accumulator_type=expressions.accumulator_type,
            saturated=partial(expressions.saturated, unit, op.output),
            requantized=partial(expressions.requantized, unit, op.output),
            float_literal=float_literal,
            float_product=expressions.float_product,
            quantized=partial(expressions.quantized, unit, op.output),
            name_of=lambda routine: routine.add_to(unit),
            **self.values(),
        )
        text = f"void NAME({', '.join(parameters)}) {{\n{textwrap.indent(body.rstrip(), '    ')}\n}}"
        function = unit.function(c_hint(self.title), text)
        tables = [unit.constant(name, table) for name, table in self.tables.items()]
        scratch = [call.scratch] if self.scratch else []
        return f"{function}({', '.join([*call.inputs, call.output, *tables, *scratch])});"


class PortableElementwise(Portable[OpType]):
    """It reads each element before it writes the same one of the output, in rising order."""

    @property
    @abstractmethod
    def element_work(self) -> Work: ...

    @property
    def work(self) -> Work:
        return (self.element_work + ITERATION) * self.op.output.size

    def overlap_offset(self, index: int) -> int | None:
        return elementwise_overlap_offset(self.op, index)
