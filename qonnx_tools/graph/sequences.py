"""Replacing sequences by plain tensors. PyTorch's exporters use them for `chunk`, `unbind` and `stack`."""

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, constant_of, input_at, is_op, producer


def remove_sequence(model: Editor, node: Node) -> None:
    """Rewrites a node that takes tensors out of a sequence to read what the sequence was made from."""
    if not is_op(node, "SequenceAt", "ConcatFromSequence"):
        return
    maker = producer(node.inputs[0])
    if maker is None:
        return
    items = _items(maker)
    if node.op == "ConcatFromSequence":
        if items is not None:
            _join(model, node, items)
        return
    position = constant_of(node.inputs[1])
    if position is None:
        return
    if items is not None and -len(items) <= position.item() < len(items):
        node.op = "Identity"
        node.inputs = [items[position.item()]]
    elif is_op(maker, "SplitToSequence"):
        _take_part(model, node, maker, position.item())


def _items(maker: Node | None) -> list[Value] | None:
    """The tensors of a sequence that is constructed, and then only appended to."""
    appended = []
    while maker is not None and is_op(maker, "SequenceInsert") and input_at(maker, 2) is None:
        appended.append(maker.inputs[1])
        maker = producer(maker.inputs[0])
    if maker is None or not is_op(maker, "SequenceConstruct", "SequenceEmpty"):
        return None
    return [*maker.inputs, *reversed(appended)]


def _join(model: Editor, node: Node, items: list[Value]) -> None:
    if node.attrs.pop("new_axis", 0):
        axes = model.integers([node.attrs["axis"]], f"{node.name}_axes")
        items = [model.add("Unsqueeze", [item, axes], node.name) for item in items]
    node.op = "Concat"
    node.inputs = items


def _take_part(model: Editor, node: Node, split: Node, position: int) -> None:
    source = split.inputs[0]
    axis = split.attrs.get("axis", 0)
    sizes = constant_of(input_at(split, 1))
    if input_at(split, 1) is None:
        index = model.integers([position] if split.attrs.get("keepdims", 1) else position, f"{node.name}_index")
        node.op = "Gather"
        node.attrs = {"axis": axis}
        node.inputs = [source, index]
        return
    if sizes is None:
        return
    if sizes.ndim == 0 and position >= 0:  # One size for all parts.
        size = sizes
        end = sizes * (position + 1)
    elif sizes.ndim > 0 and -len(sizes) <= position < len(sizes):
        size = sizes[position]
        end = np.cumsum(sizes)[position]
    else:
        return
    settings = [model.integers([number], f"{node.name}_part") for number in (end - size, end, axis)]
    node.op = "Slice"
    node.inputs = [source, *settings]
