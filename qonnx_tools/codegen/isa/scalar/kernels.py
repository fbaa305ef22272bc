"""The kernels that every scalar core gets."""

from qonnx_tools.codegen.isa.scalar.assembler import Scalar
from qonnx_tools.codegen.isa.scalar.copy import Copy
from qonnx_tools.codegen.isa.scalar.dwconv import Depthwise
from qonnx_tools.codegen.isa.scalar.elementwise import Product, ScaleAndShift, WeightedSum
from qonnx_tools.codegen.isa.scalar.lookup import InterpolatedTable, Table
from qonnx_tools.codegen.isa.scalar.matmul import TensorMatMul
from qonnx_tools.codegen.isa.scalar.matrix import DirectMatrix, Matrix
from qonnx_tools.codegen.isa.scalar.pool import Extreme, Sum
from qonnx_tools.codegen.isa.scalar.resize import Blend
from qonnx_tools.codegen.kernel import implements
from qonnx_tools.program.ops import (
    Add,
    Affine,
    Conv,
    Interpolate,
    Lookup,
    MatMul,
    MaxPool,
    Multiply,
    Rearrange,
    Resize,
    SumPool,
)

_KERNELS = (
    (Conv, Matrix),
    (Conv, DirectMatrix),
    (Conv, Depthwise),
    (MatMul, TensorMatMul),
    (Resize, Blend),
    (Rearrange, Copy),
    (MaxPool, Extreme),
    (SumPool, Sum),
    (Add, WeightedSum),
    (Multiply, Product),
    (Affine, ScaleAndShift),
    (Affine, Table),
    (Lookup, Table),
    (Interpolate, InterpolatedTable),
)


def offer_kernels(core: type[Scalar], family: str) -> None:
    for op_type, kernel in _KERNELS:
        implements(op_type, family)(type(kernel.__name__, (kernel,), {"core": core}))
