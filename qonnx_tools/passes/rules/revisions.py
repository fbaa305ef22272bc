"""What the rewrites leave alone for the sake of stored calibration statistics.

Statistics name the tensors of the rewritten model and carry its digest. A rule that starts to fire where it did not
would make them useless, so it belongs to a new revision, and a run that loads older statistics does without it.
"""

from qonnx_tools.graph import Node, is_op

LATEST_REVISION = 4
"""Revision 2 runs every element-wise function, a user's too, in the layout that saves a Transpose."""
KEEPS_RECURRENT_LAYERS = 4
"""From this revision on, recurrent layers that stay in float for onnxruntime are not written as Scans.

A run that does write them records the revision before, so this one must add nothing else.
"""
KNOWS_INTEGERS = 3
"""From this revision on, masks and arithmetic on indices are rewritten, and so are layers with `sequence_lens`."""
FINDS_ALL_UNUSED_INPUTS = 3
"""From this revision on, an input may count as unused though it is multiplied by zero, or has dynamic sizes."""
REMOVES_EMPTY_VALUES = 3
"""From this revision on, loading takes out the tensors without elements, and every sequence of a fixed length."""
KEEPS_ENERGIES = 3
"""From this revision on, what is summed on its way to a root or a logarithm gets no offset that could cancel."""
FUSES_FRONT_ENDS = 3
"""From this revision on, a layer whose weights are a DFT basis is part of a front end, and a real mask
multiplies a spectrum as a real one."""

_SUNK_IN_REVISION_1 = (
    *("Abs", "Add", "And", "Cast", "Ceil", "Celu", "Clip", "Concat", "Cos", "Div", "Elu", "Equal", "Erf", "Exp"),
    *("Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "LeakyRelu", "Less", "LessOrEqual"),
    *("Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "PRelu", "Reciprocal", "ReduceMax"),
    *("ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Round", "Selu", "Sigmoid", "Sign", "Sin", "Slice", "Softplus"),
    *("Softsign", "Sqrt", "Sub", "Sum", "Tanh", "ThresholdedRelu", "Where", "Xor"),
)


def may_change_layout(node: Node, revision: int) -> bool:
    return revision >= 2 or is_op(node, *_SUNK_IN_REVISION_1)


def stops_folding(node: Node) -> bool:
    """A scale commutes with these too, but no revision so far folds one past them."""
    return is_op(node, "Div", "Mul", "ReduceMax", "ReduceMin", "ReduceSum", "Resize")
