"""The last frames of a signal, kept in order or in a ring."""

from functools import cached_property
from typing import Any

from qonnx_tools.codegen.kernel import OpType, implements
from qonnx_tools.codegen.portable.base import Portable
from qonnx_tools.codegen.portable.counts import ITERATION, OUTER_ITERATION
from qonnx_tools.codegen.portable.expressions import copied, narrowest
from qonnx_tools.fixedpoint import Array, Encoding
from qonnx_tools.program import Float, Tensor
from qonnx_tools.program.ops import Advance, RingRead, RingWrite, Shift
from qonnx_tools.targets import Work

_UNROLLED_WORDS = 4


def _copy(target: str, source: str, count: int, given: Tensor, wanted: Tensor) -> str:
    """Copies elements in rising order, by words where every row starts on one and no code changes."""
    value = copied(f"({source})[i]", given, wanted)
    by_element = f"for (int32_t i = 0; i < {count}; i++) ({target})[i] = {value};"
    if not _moves_words(given, wanted):
        return by_element
    words = count * wanted.dtype.itemsize // 4
    blocks, rest = divmod(words, _UNROLLED_WORDS)
    lines = [
        "#if defined(__GNUC__)",
        "{",
        "    typedef uint32_t __attribute__((may_alias)) word;",
        f"    word *to = (word *)(void *)({target});",
        f"    const word *from = (const word *)(const void *)({source});",
    ]
    if blocks:
        lines += [
            f"    for (int32_t i = 0; i < {blocks}; i++, to += 4, from += 4) {{",
            "        const uint32_t a = from[0], b = from[1], c = from[2], d = from[3];",
            "        to[0] = a, to[1] = b, to[2] = c, to[3] = d;",
            "    }",
        ]
    lines += [f"    to[{word}] = from[{word}];" for word in range(rest)]
    return "\n".join([*lines, "}", "#else", by_element, "#endif"])


def _moves_words(given: Tensor, wanted: Tensor) -> bool:
    row = wanted.shape[-1] * wanted.dtype.itemsize
    return given.stores_like(wanted) and given.is_word_aligned and wanted.is_word_aligned and row % 4 == 0


def _copy_work(count: int, given: Tensor, wanted: Tensor) -> Work:
    if _moves_words(given, wanted):
        return Work(word_copies=count * wanted.dtype.itemsize // 4)
    return (Work(loads=1, stores=1) + ITERATION) * count


class _Copying(Portable[OpType]):
    tensor_types = (Encoding, Float)

    def values(self) -> dict[str, Any]:
        return {"copy": _copy}


class _InPlace(_Copying[OpType]):
    def overlap_offset(self, index: int) -> int | None:
        return None if index else 0


@implements(Shift)
class PortableShift(_InPlace[Shift]):
    title = "shift"
    template = """
        % set depth, size = y.shape
        (void)x0;
        {{copy("y", "y + %d" % size, (depth - 1) * size, y, y)}}
        {{copy("y + %d" % ((depth - 1) * size), "x1", size, op.inputs[1], y)}}
    """

    @property
    def work(self) -> Work:
        rows, frame = self.op.inputs
        y = self.op.output
        return _copy_work(y.size - frame.size, rows, y) + _copy_work(frame.size, frame, y)


@implements(RingWrite)
class PortableRingWrite(_InPlace[RingWrite]):
    title = "ring write"
    template = """
        (void)x0;
        y += *x1 * {{y.shape[1]}};
        {{copy("y", "x2", y.shape[1], op.inputs[2], y)}}
    """

    @property
    def work(self) -> Work:
        frame = self.op.inputs[2]
        return Work(loads=1, multiply_adds=1) + _copy_work(frame.size, frame, self.op.output)


@implements(RingRead)
class PortableRingRead(_Copying[RingRead]):
    title = "ring read"
    template = """
        % set depth, size = x.shape
        for (int32_t n = 0; n < {{y.shape[0]}}; n++, y += {{size}}) {
            const int32_t row = *x1 + rows[n] - (*x1 + rows[n] < {{depth}} ? 0 : {{depth}});
            {{copy("y", "x0 + row * %d" % size, size, x, y) | indent(4)}}
        }
    """

    @property
    def work(self) -> Work:
        row = Work(loads=2, selects=1, multiply_adds=1) + OUTER_ITERATION
        return row * len(self.op.rows) + _copy_work(self.op.output.size, self.op.inputs[0], self.op.output)

    @cached_property
    def tables(self) -> dict[str, Array]:
        return {"rows": narrowest(self.op.rows)}


@implements(Advance)
class PortableAdvance(_InPlace[Advance]):
    title = "ring position"
    template = "*y = *x < {{op.depth - 1}} ? *x + 1 : 0;"

    @property
    def work(self) -> Work:
        return Work(loads=1, selects=1, stores=1)
