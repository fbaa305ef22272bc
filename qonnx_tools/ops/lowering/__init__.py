"""What operators lower with: lazy views of values, and the context that turns them into tensors and ops."""

from qonnx_tools.ops.lowering.constant_tables import compress
from qonnx_tools.ops.lowering.context import Lowering, RefusalError
from qonnx_tools.ops.lowering.floats import from_floats, to_floats
from qonnx_tools.ops.lowering.requantize import affine_op, choose_multipliers, multipliers_into
from qonnx_tools.ops.lowering.sources import Computed, Constant, FloatInput, Mapped, Scaled, Source, Stored
from qonnx_tools.ops.lowering.view import View

__all__ = [
    "Computed",
    "Constant",
    "FloatInput",
    "Lowering",
    "Mapped",
    "RefusalError",
    "Scaled",
    "Source",
    "Stored",
    "View",
    "affine_op",
    "choose_multipliers",
    "compress",
    "from_floats",
    "multipliers_into",
    "to_floats",
]
