"""The integer program: channels-last tensors, ops, a verifier, and the simulator that specifies the C."""

from qonnx_tools.program.program import Port, Program
from qonnx_tools.program.simulate import Simulator
from qonnx_tools.program.steps import If, Loop, Op, Step, all_ops, map_ops
from qonnx_tools.program.tensor import Buffer, Float, MemorySpace, Tensor, TensorType
from qonnx_tools.program.verify import verify
from qonnx_tools.program.window import Window

__all__ = [
    "Buffer",
    "Float",
    "If",
    "Loop",
    "MemorySpace",
    "Op",
    "Port",
    "Program",
    "Simulator",
    "Step",
    "Tensor",
    "TensorType",
    "Window",
    "all_ops",
    "map_ops",
    "verify",
]
