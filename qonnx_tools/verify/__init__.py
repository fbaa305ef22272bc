"""Building and running generated C, on this machine and under QEMU."""

from qonnx_tools.verify.compare import compare, run_generated
from qonnx_tools.verify.inputs import random_inputs
from qonnx_tools.verify.machines import Emulator, Host, Machine, MissingToolError, emulator_for

__all__ = [
    "Emulator",
    "Host",
    "Machine",
    "MissingToolError",
    "compare",
    "emulator_for",
    "random_inputs",
    "run_generated",
]
