"""Replacing sequences by plain tensors. PyTorch's exporters use them for `chunk`, `unbind` and `stack`."""

from collections.abc import Mapping

import numpy as np

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.loop_lists import collect_list
from qonnx_tools.graph.nodes import Node, Value, constant_of, has_shape, input_at, is_op, item_name, producer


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


def unpack_sequences(model: Editor) -> dict[str, list[str]]:
    """Replaces each sequence whose length follows from shapes. One that is an output becomes an output for each item.

    Returns the names of those items. Shapes behind a sequence are known only once it is gone, so this takes rounds.
    """
    unpacked = {}
    while True:
        items: dict[int, list[Value]] = {}
        changed = False
        for graph, node in model.walk():
            if (made := _made_by(graph, node, items)) is not None:
                items[id(node.outputs[0])] = made
            elif node.inputs and id(node.inputs[0]) in items:
                changed |= _read_items(graph, node, items[id(node.inputs[0])])
            else:
                changed |= collect_list(graph, node)
        outputs = []
        for value in model.outputs:
            if not items.get(id(value)):
                outputs.append(value)
                continue
            named = [_named(model, item, item_name(value.name, index)) for index, item in enumerate(items[id(value)])]
            unpacked[value.name] = [item.name for item in named]
            outputs += named
            changed = True
        model.graph.outputs = outputs
        if not changed:
            model.tidy()
            return unpacked
        model.refresh()


def _named(model: Editor, item: Value, name: str) -> Value:
    """In a file of ours, it has that name already."""
    return item if item.name == name else model.add("Identity", [item], name, output_name=name)


def _made_by(model: Editor, node: Node, known: Mapping[int, list[Value]]) -> list[Value] | None:
    """The items of the sequence that the node gives."""
    if is_op(node, "SequenceConstruct", "SequenceEmpty"):
        return list(node.inputs)
    if is_op(node, "SplitToSequence"):
        return _parts(model, node)
    if not is_op(node, "Identity", "SequenceErase", "SequenceInsert") or id(node.inputs[0]) not in known:
        return None
    items = list(known[id(node.inputs[0])])
    if node.op == "SequenceInsert":
        position = _position(input_at(node, 2), len(items), last=len(items))
        return None if position is None else [*items[:position], node.inputs[1], *items[position:]]
    if node.op == "SequenceErase":
        position = _position(input_at(node, 1), len(items), last=len(items) - 1)
        return None if position is None else [*items[:position], *items[position + 1 :]]
    return items


def _position(given: Value | None, length: int, last: int) -> int | None:
    """Counted from the front. None if it is computed, or out of range."""
    stated = np.array(last) if given is None else constant_of(given)
    if stated is None or stated.size != 1:
        return None
    position = int(stated.item())
    if position < 0:
        position += length
    return position if 0 <= position <= last else None


def _parts(model: Editor, split: Node) -> list[Value] | None:
    source = split.inputs[0]
    given = input_at(split, 1)
    sizes = np.array(1) if given is None else constant_of(given)
    if sizes is None or not has_shape(source):
        return None
    axis = split.attrs.get("axis", 0)
    length = source.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        sizes = np.diff([*range(0, length, int(sizes)), length])
    if sizes.ndim != 1 or sizes.sum() != length or not sizes.size:
        return None
    parts = [model.variable(f"{split.name}_part") for _ in sizes]
    model.add_node("Split", [source, model.integers(sizes, f"{split.name}_sizes")], parts, split.name, axis=axis)
    if given is not None or split.attrs.get("keepdims", 1):
        return parts
    axes = model.integers([axis], f"{split.name}_axes")
    return [model.add("Squeeze", [part, axes], split.name) for part in parts]


def _read_items(model: Editor, node: Node, items: list[Value]) -> bool:
    """Whether the node now does without the sequence."""
    if is_op(node, "ConcatFromSequence") and items:
        _join(model, node, items)
        return True
    if is_op(node, "SequenceLength"):
        result = model.integers(len(items), f"{node.name}_length")
    elif is_op(node, "SequenceAt") and (at := _position(node.inputs[1], len(items), len(items) - 1)) is not None:
        result = items[at]
    else:
        return False
    node.op = "Identity"
    node.inputs = [result]
    return True
