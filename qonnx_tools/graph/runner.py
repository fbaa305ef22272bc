"""Running a graph on many samples a call."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.custom import CUSTOM_OPERATORS
from qonnx_tools.graph.names import Names
from qonnx_tools.graph.runtime import Session
from qonnx_tools.graph.writer import IR_VERSION

Batch = dict[str, Array]
"""For each tensor, samples stacked along a new first axis. A tensor inside a loop has the step as its second axis."""


class Runner:
    """Computes named tensors, those inside loops too, for a batch of samples.

    The graph has a batch of one, so it becomes the body of a `Scan` over the samples. That suits every operator.
    """

    def __init__(self, proto: onnx.ModelProto, outputs: Iterable[str], *, optimize: bool = False) -> None:
        self._inputs = [value.name for value in proto.graph.input]
        self._wanted = list(dict.fromkeys(outputs))
        self._computed = [name for name in self._wanted if name not in self._inputs]
        self._one_by_one = any((node.domain, node.op_type) in CUSTOM_OPERATORS for node in proto.graph.node)
        """Users' operators run in numpy, which cannot be inside a `Scan`."""
        if self._computed:
            wrap = _with_outputs if self._one_by_one else _over_samples
            self._session = Session(wrap(proto, self._computed), optimize=optimize)

    def run(self, batch: Mapping[str, Array]) -> Batch:
        found = dict(batch)
        if self._computed:
            found.update(zip(self._computed, self._compute(batch), strict=True))
        return {name: found[name] for name in self._wanted}

    def _compute(self, batch: Mapping[str, Array]) -> Iterable[Array]:
        if not self._one_by_one:
            stacked = {_stacked(name): np.ascontiguousarray(batch[name]) for name in self._inputs}
            return self._session.run(stacked).values()
        feeds = zip(*(batch[name] for name in self._inputs), strict=True)
        results = [self._session.run(dict(zip(self._inputs, feed, strict=True))).values() for feed in feeds]
        return map(np.stack, zip(*results, strict=True))


def _stacked(name: str) -> str:
    return f"{name} of each sample"


def _over_samples(proto: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    inputs = [
        helper.make_tensor_value_info(_stacked(value.name), value.type.tensor_type.elem_type, None)
        for value in proto.graph.input
    ]
    results = [onnx.ValueInfoProto(name=_stacked(name)) for name in outputs]
    scan = helper.make_node(
        "Scan",
        inputs=[value.name for value in inputs],
        outputs=[value.name for value in results],
        body=onnx.GraphProto(name="sample"),
        num_scan_inputs=len(inputs),
    )
    graph = helper.make_graph([scan], "samples", inputs, results)
    wrapped = helper.make_model(graph, opset_imports=proto.opset_import, ir_version=IR_VERSION)
    wrapped.functions.extend(proto.functions)
    # The helpers copy what they are given, so the body, with its weights, is filled in last.
    body = helper.get_node_attr_value(wrapped.graph.node[0], "body")
    body.CopyFrom(proto.graph)
    _set_outputs(body, outputs)
    return wrapped


def _with_outputs(proto: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    probed = onnx.ModelProto()
    probed.CopyFrom(proto)
    probed.ir_version = IR_VERSION
    _set_outputs(probed.graph, outputs)
    return probed


def _set_outputs(graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
    types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    visible = _expose(graph, set(outputs), Names())
    results = [onnx.ValueInfoProto(name=visible[name], type=types.get(visible[name])) for name in outputs]
    del graph.output[:]
    graph.output.extend(results)


def _expose(graph: onnx.GraphProto, wanted: set[str], names: Names) -> dict[str, str]:
    """Adds scan outputs for the wanted tensors inside loops. Returns what each wanted tensor is called in `graph`."""
    local = [*(value.name for value in graph.input), *(name for node in graph.node for name in node.output)]
    visible = {name: name for name in local if name in wanted}
    for node in graph.node:
        if node.op_type != "Scan":
            continue
        body = helper.get_node_attr_value(node, "body")
        for name, inner in _expose(body, wanted, names).items():
            step = names.fresh(f"{name} at a step")
            visible[name] = names.fresh(f"{name} at each step")
            body.node.append(helper.make_node("Identity", [inner], [step]))
            body.output.append(onnx.ValueInfoProto(name=step))
            node.output.append(visible[name])
            for attribute in node.attribute:
                if attribute.name in ("scan_output_axes", "scan_output_directions"):
                    attribute.ints.append(0)
    return visible
