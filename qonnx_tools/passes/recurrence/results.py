"""Keeping a whole sequence of results only where it is needed."""

import numpy as np

from qonnx_tools.graph import Model, Node, is_op, producer, readers, shape_of
from qonnx_tools.graph.bodies import without_identities
from qonnx_tools.graph.nodes import position_of
from qonnx_tools.ops.scan import ScanForm
from qonnx_tools.passes.rules.selections import Selection, Tracer, selects


def read_final_states(model: Model) -> list[Node]:
    """Makes whatever selects only the last step of a sequence read the final state. Returns the Scans concerned."""
    tracer = Tracer()
    found = []
    reached = {value.name for node in model.nodes if is_op(node, "Scan") for value in node.outputs}
    for node in model.nodes:
        if selects(node) and any(value.name in reached for value in node.inputs):
            for value in node.outputs:
                selection = tracer.trace(value)
                if selection and (scan := producer(selection.source)) and (final := _final(model, scan, selection)):
                    found.append((scan, value, final))
                else:
                    reached.add(value.name)
    for scan in (node for node in model.nodes if is_op(node, "Scan") and ScanForm(node).steps == 1):
        for value in scan.outputs[ScanForm(scan).states :]:
            whole = tracer.trace(value)
            if whole and (readers(value) or model.is_output(value)) and (final := _final(model, scan, whole)):
                found.append((scan, value, final))
    for scan, value, final in found:
        if not model.is_output(value) or producer(value) is not scan:
            model.replace(value, final.build(model, f"{scan.name}_last_step"))
    return list({id(scan): scan for scan, _, _ in found}.values())


def _final(model: Model, scan: Node, selection: Selection) -> Selection | None:
    """The same elements as a selection from a final state."""
    if not is_op(scan, "Scan"):
        return None
    form = ScanForm(scan)
    (body,) = model.bodies(scan)
    place = position_of(selection.source, scan.outputs)
    if place < form.states or any(form.output_axes):
        return None
    step, index = np.divmod(selection.index, np.prod(shape_of(body.outputs[place]), dtype=np.int64))
    carried = [without_identities(value) for value in body.outputs[: form.states]]
    collected = without_identities(body.outputs[place])
    last_step = 0 if form.outputs_backwards[place - form.states] else form.steps - 1
    if not any(collected is value for value in carried) or (step != last_step).any():
        return None
    return Selection(scan.outputs[position_of(collected, carried)], np.asarray(index))
