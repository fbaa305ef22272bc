"""What users see of a model: its inputs, its outputs and its metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx
from onnx import helper

from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.nodes import Value, producer, walk
from qonnx_tools.graph.precision import OTHER_FLOATS
from qonnx_tools.graph.reader import declared_dtype, declared_shape, metadata_of
from qonnx_tools.graph.shapes import check_size
from qonnx_tools.graph.writer import IR_VERSION, OPSET, write_graph


@dataclass
class Interface:
    """What the original file said about itself, to be written back."""

    header: onnx.ModelProto
    """Its producer, version and doc string."""
    metadata: dict[str, str]
    domains: dict[str, int]
    declared: dict[str, onnx.ValueInfoProto]
    """Its inputs and outputs."""
    batch_axes: dict[str, int] = field(default_factory=dict)
    """For each input with a dynamic batch, the axis."""

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Self:
        kept = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
        header = onnx.ModelProto(**{key: getattr(proto, key) for key in kept if getattr(proto, key)})
        header.graph.metadata_props.extend(proto.graph.metadata_props)
        # Copies, as a reference into the original would keep all its weights alive.
        declared = {
            value.name: onnx.ValueInfoProto.FromString(value.SerializeToString())
            for value in (*proto.graph.input, *proto.graph.output)
        }
        metadata = metadata_of(proto)
        return cls(header, metadata, {entry.domain: entry.version for entry in proto.opset_import}, declared)

    def shape(self, name: str) -> list[int | str | None]:
        """As declared, or empty."""
        return declared_shape(self.declared[name]) or [] if name in self.declared else []

    def write(self, model: Editor) -> onnx.ModelProto:
        model.tidy()
        proto = onnx.ModelProto(ir_version=IR_VERSION)
        proto.MergeFrom(self.header)
        domains = {node.domain: self.domains.get(node.domain, 1) for node in walk(model.graph) if node.domain}
        proto.opset_import.extend(helper.make_opsetid(*entry) for entry in {"": OPSET, **domains}.items())
        helper.set_model_props(proto, self.metadata)
        write_graph(model.graph, proto.graph)
        for value in (*proto.graph.input, *proto.graph.output):
            if original := self.declared.get(value.name):
                value.MergeFrom(
                    onnx.ValueInfoProto(doc_string=original.doc_string or None, metadata_props=original.metadata_props)
                )
                if not value.type.tensor_type.HasField("shape"):
                    value.type.CopyFrom(original.type)
        return proto

    def restore_types(self, model: Editor) -> None:
        """Casts at the edges of a model whose inputs or outputs were not float32."""
        for value in {id(value): value for value in (*model.inputs, *model.outputs)}.values():
            original = self.declared.get(value.name)
            if (
                not original
                or (kind := original.type.tensor_type.elem_type) not in OTHER_FLOATS
                or value.dtype != np.float32
            ):
                continue
            outer = model.variable(value.name, value.shape, declared_dtype(original))
            outer.name, value.name = value.name, outer.name
            if producer(value):
                model.add_node("Cast", [value], [outer], "Cast", to=kind)
            else:
                model.add_node("Cast", [outer], [value], "Cast", to=onnx.TensorProto.FLOAT)
            model.graph.inputs = [outer if other is value else other for other in model.inputs]
            model.graph.outputs = [outer if other is value else other for other in model.outputs]


def cut(model: Editor, names: Sequence[str]) -> None:
    """Makes these values the outputs, and drops the inputs that they do not depend on."""
    values = {name: value for name, value in model.graph.tensors().items() if producer(value)}
    for name in names:
        if name not in values:
            advice = did_you_mean(name, values)
            advice = advice if len(advice) < 400 else "A viewer such as Netron shows the names."
            raise QonnxError(f'outputs: no node of the model computes "{name}". {advice}')
        if names.count(name) > 1:
            raise QonnxError(f'outputs: "{name}" is listed twice.')
    model.graph.outputs = [values[name] for name in names]
    model.tidy()
    model.graph.inputs = [value for value in model.inputs if value.outputs]


def fix_inputs(model: Editor, proto: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Gives each input a fixed shape, and returns the axis of each dynamic batch."""
    known = [value.name for value in proto.graph.input]
    if unknown := [name for name in shapes if name not in known]:
        raise QonnxError(f'inputs: the model has no input "{unknown[0]}". {did_you_mean(unknown[0], known)}')
    batch_names = {value.shape[0] for value in model.inputs if value.shape and isinstance(value.shape[0], str)} - {"?"}
    axes = {}
    for value in model.inputs:
        if value.dtype is None:
            raise QonnxError(f'the input "{value.name}" is not a tensor. Export the model with tensors as its inputs.')
        declared = list(value.shape or [])
        is_batch = [
            not isinstance(size, int) and (axis == 0 or size in batch_names or "batch" in str(size).lower())
            for axis, size in enumerate(declared)
        ]
        value.shape = _fixed_shape(value, shapes.get(value.name), is_batch)
        check_size(value)
        if found := [axis for axis, size in enumerate(value.shape[: len(declared)]) if is_batch[axis] and size == 1]:
            named = [axis for axis in found if "batch" in str(declared[axis]).lower()]
            axes[value.name] = (named or found)[0]
    # Values behind an operator that we do not know have only their declared shapes.
    for node in walk(model.graph):
        for value in node.outputs:
            if axes and value.shape and not isinstance(value.shape[0], int):
                value.shape[0] = 1
    return axes


def _fixed_shape(value: Value, given: Sequence[int] | None, is_batch: list[bool]) -> list[int]:
    declared = value.shape
    shown = (
        "no declared shape" if declared is None else f"the shape [{', '.join(str(size or '?') for size in declared)}]"
    )
    if given is None:
        sizes = [1 if batch else size for size, batch in zip(declared or [], is_batch, strict=True)]
        if declared is None or not all(isinstance(size, int) for size in sizes):
            raise QonnxError(
                f'the input "{value.name}" has {shown}. Fix its sizes with `inputs:`, or give calibration data.'
            )
        return sizes
    fits = declared is None or (
        len(given) == len(declared)
        and all(old == new for old, new in zip(declared, given, strict=True) if isinstance(old, int))
    )
    if not fits or min(given, default=1) < 1:
        raise QonnxError(f'the input "{value.name}" has {shown}, so it cannot be {list(given)}.')
    return [int(size) for size in given]
