"""The ops of a program. Each has its specification in numpy, and says what optimizers need to know of it."""

from qonnx_tools.program.ops.argmax import ArgMax
from qonnx_tools.program.ops.arithmetic import Add, Binary, Divide, Maximum, Multiply
from qonnx_tools.program.ops.conv import Conv
from qonnx_tools.program.ops.conv_lookup import ConvLookup
from qonnx_tools.program.ops.elementwise import Affine, Interpolate, Lookup
from qonnx_tools.program.ops.embedding import Embed
from qonnx_tools.program.ops.float_fft import FloatButterflies
from qonnx_tools.program.ops.float_sums import FloatBlend, FloatConv, FloatMatMul, FloatPool, FloatRunningSum, Reduction
from qonnx_tools.program.ops.floats import FloatCode, FloatMap, FromFloat, ToFloat
from qonnx_tools.program.ops.history import Advance, RingRead, RingWrite, Shift
from qonnx_tools.program.ops.indexing import Scatter, Take
from qonnx_tools.program.ops.integers import Accumulate, Calculate, Operation, Truncate
from qonnx_tools.program.ops.inverse_spectrogram import InverseSpectrogram, inverse_spectrogram_op
from qonnx_tools.program.ops.logic import Compare, Select, Staircase
from qonnx_tools.program.ops.matmul import MatMul
from qonnx_tools.program.ops.normalization import Normalize
from qonnx_tools.program.ops.pool import MaxPool, SumPool
from qonnx_tools.program.ops.pool_positions import PoolPositions
from qonnx_tools.program.ops.rearrange import Rearrange, Update
from qonnx_tools.program.ops.resize import Resize, Taps
from qonnx_tools.program.ops.sampling import Sample, SampleFloats
from qonnx_tools.program.ops.softmax import Exponentials, LogSoftmax, Softmax
from qonnx_tools.program.ops.spectrogram import Spectrogram, spectrogram_op
from qonnx_tools.program.ops.trees import Tree, TreeEnsemble

__all__ = [
    "Accumulate",
    "Add",
    "Advance",
    "Affine",
    "ArgMax",
    "Binary",
    "Calculate",
    "Compare",
    "Conv",
    "ConvLookup",
    "Divide",
    "Embed",
    "Exponentials",
    "FloatBlend",
    "FloatButterflies",
    "FloatCode",
    "FloatConv",
    "FloatMap",
    "FloatMatMul",
    "FloatPool",
    "FloatRunningSum",
    "FromFloat",
    "Interpolate",
    "InverseSpectrogram",
    "LogSoftmax",
    "Lookup",
    "MatMul",
    "MaxPool",
    "Maximum",
    "Multiply",
    "Normalize",
    "Operation",
    "PoolPositions",
    "Rearrange",
    "Reduction",
    "Resize",
    "RingRead",
    "RingWrite",
    "Sample",
    "SampleFloats",
    "Scatter",
    "Select",
    "Shift",
    "Softmax",
    "Spectrogram",
    "Staircase",
    "SumPool",
    "Take",
    "Taps",
    "ToFloat",
    "Tree",
    "TreeEnsemble",
    "Truncate",
    "Update",
    "inverse_spectrogram_op",
    "spectrogram_op",
]
