"""Writing the operators of other tools as standard ONNX."""

import onnx


def standardized(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The argument is never changed."""
    return proto
