"""Lists that a Loop appends to, as TorchScript writes `outputs.append(h)`, become results that the Loop collects."""

from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Node, Value, has_shape, input_at, is_op, producer, readers


def collect_list(model: Editor, loop: Node) -> bool:
    """Rewrites one of the node's lists, and returns whether it had any."""
    if not is_op(loop, "Loop"):
        return False
    (body,) = model.bodies(loop)
    if len(loop.outputs) != len(body.outputs) - 1:
        return False
    for index in range(2, len(loop.inputs)):
        item = _appended(loop, body, index)
        if item is None:
            continue
        sequence = loop.outputs[index - 2]
        stack = model.variable(f"{sequence.name}_stack")
        del loop.inputs[index]
        del loop.outputs[index - 2]
        del body.graph.inputs[index]
        del body.graph.outputs[index - 1]
        body.graph.outputs.append(body.add("Identity", [item], f"{loop.name}_item"))
        loop.outputs.append(stack)
        for reader in readers(sequence):
            if is_op(reader, "ConcatFromSequence") and reader.attrs.get("new_axis"):
                _move_steps(reader, stack, rank=len(item.shape) + 1)
        model.add_node("SplitToSequence", [stack], [sequence], loop.name, keepdims=0)
        return True
    return False


def _appended(loop: Node, body: Editor, index: int) -> Value | None:
    """What each step appends to that input of the loop, if it is a list that starts empty and has no other use."""
    before = body.inputs[index]
    after = body.outputs[index - 1]
    append = body.only_reader(before)
    if append is None or not is_op(append, "SequenceInsert") or append.outputs[0] is not after:
        return None
    is_only_carried = not readers(after) and sum(value is after for value in body.outputs) == 1
    if input_at(append, 2) is not None or not is_only_carried:
        return None
    item = append.inputs[1]
    return item if is_op(producer(loop.inputs[index]), "SequenceEmpty") and has_shape(item) else None


def _move_steps(node: Node, stack: Value, rank: int) -> None:
    """Stacking the items anew only moves the axis of the steps."""
    order = list(range(1, rank))
    order.insert(node.attrs["axis"] % rank, 0)
    node.op = "Transpose"
    node.attrs = {"perm": order}
    node.inputs = [stack]
