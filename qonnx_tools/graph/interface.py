"""What users see of a model: its inputs, its outputs and its metadata."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx
from onnx import helper

from qonnx_tools.errors import QonnxError, did_you_mean
from qonnx_tools.graph.editor import Editor
from qonnx_tools.graph.empty import compute_empty, is_empty
from qonnx_tools.graph.nodes import Value, producer, walk
from qonnx_tools.graph.precision import OTHER_FLOATS
from qonnx_tools.graph.reader import declared_dtype, declared_shape, metadata_of
from qonnx_tools.graph.schemas import TensorType, type_of
from qonnx_tools.graph.sequences import unpack_sequences
from qonnx_tools.graph.shapes import check_size
from qonnx_tools.graph.state import record_state, state_pairs
from qonnx_tools.graph.writer import IR_VERSION, OPSET, element_type, write_graph

_LONGEST_ADVICE = 400
"""In characters. With no close match, the advice would list every value of the model."""


@dataclass
class Interface:
    """What the original file said about itself, to be written back."""

    header: onnx.ModelProto
    """Its producer, version and doc string."""
    metadata: dict[str, str]
    domains: dict[str, int]
    declared: dict[str, onnx.ValueInfoProto]
    """Its inputs, in order, and then its outputs."""
    batch_axes: dict[str, int] = field(default_factory=dict)
    """For each input with a dynamic batch, the axis."""
    unused: dict[str, list[int]] = field(default_factory=dict)
    """The inputs that no output depends on, with their shapes. Only the exported file has them."""
    sequences: dict[str, list[str]] = field(default_factory=dict)
    """The outputs that are sequences in the file, each with the outputs that stand for its items."""
    output_order: list[str] = field(default_factory=list)
    """The names of those items and of all other outputs, as they were loaded."""
    empty_outputs: dict[str, TensorType] = field(default_factory=dict)
    """Those without elements. Only the exported file and the C have them."""
    empty_state: dict[str, str] = field(default_factory=dict)
    """The pairs of state without elements, which only the exported file names."""

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Self:
        kept = ("producer_name", "producer_version", "domain", "model_version", "doc_string")
        header = onnx.ModelProto(**{key: getattr(proto, key) for key in kept if getattr(proto, key)})
        header.graph.metadata_props.extend(proto.graph.metadata_props)
        weights = {tensor.name for tensor in proto.graph.initializer}
        inputs = [value for value in proto.graph.input if value.name not in weights]
        # Copies, as a reference into the original would keep all its weights alive.
        declared = {
            value.name: onnx.ValueInfoProto.FromString(value.SerializeToString())
            for value in (*inputs, *proto.graph.output)
        }
        domains = {entry.domain: entry.version for entry in proto.opset_import}
        return cls(header=header, metadata=metadata_of(proto), domains=domains, declared=declared)

    def shape(self, name: str) -> list[int | str | None]:
        """As declared, or empty."""
        if name not in self.declared:
            return []
        return declared_shape(self.declared[name]) or []

    def write(self, model: Editor) -> onnx.ModelProto:
        model.tidy()
        proto = onnx.ModelProto(ir_version=IR_VERSION)
        proto.MergeFrom(self.header)
        domains = {node.domain: self.domains.get(node.domain, 1) for node in walk(model.graph) if node.domain}
        for domain, version in {"": OPSET, **domains}.items():
            proto.opset_import.append(helper.make_opsetid(domain, version))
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

    def set_aside(self, model: Editor, names: Collection[str], shapes: Mapping[str, Sequence[int]]) -> None:
        """Takes these unused inputs out of the model. Their dynamic sizes are 1, unless `shapes` has them."""
        unused = [value for value in model.inputs if value.name in names]
        for value in unused:
            if 0 in shapes.get(value.name, ()) and not _fits(shapes[value.name], value.shape):
                raise _misfit(value, shapes[value.name])
        model.graph.inputs = [value for value in model.inputs if value.name not in names]
        for value in unused:
            shape = [size if isinstance(size, int) else 1 for size in shapes.get(value.name, value.shape or [])]
            self.unused[value.name] = shape
            if value.outputs:  # It is empty, only measured or multiplied by zero, so any value will do but zero.
                value.shape = shape
                check_size(value)
                stand_in = np.ones(shape, value.dtype)
                value.name = model.names.fresh(value.name)
                value.to_constant(stand_in)

    def unpack_outputs(self, model: Editor) -> None:
        """Makes each item of a sequence an output of its own."""
        self.sequences = unpack_sequences(model)
        for name, items in self.sequences.items():
            if name in self.declared:
                kind = self.declared[name].type.sequence_type.elem_type
                self.declared |= {item: onnx.ValueInfoProto(name=item, type=kind) for item in items}

    def set_empty_outputs_aside(self, model: Editor) -> None:
        self.output_order = [value.name for value in model.outputs]
        self.empty_outputs = {value.name: type_of(value) for value in model.outputs if is_empty(value)}
        if self.empty_outputs.keys() == set(self.output_order):
            first = model.outputs[0]
            raise QonnxError(
                f'the output "{first.name}" has the shape {list(first.shape)}, and no output has any element. Check'
                " the sizes of the inputs, or end the model earlier with `outputs:`."
            )
        model.graph.outputs = [value for value in model.outputs if not is_empty(value)]
        model.tidy()

    def keep_state(self, pairs: Mapping[str, str]) -> None:
        """State without elements is none to passes or to the C."""
        self.empty_state = {
            name: source for name, source in pairs.items() if name in self.unused and source in self.empty_outputs
        }
        record_state(self.metadata, {name: source for name, source in pairs.items() if name not in self.empty_state})

    def place_of(self, empty_output: str, outputs: Collection[str]) -> int:
        """Where it belongs among these outputs."""
        earlier = self.output_order[: self.output_order.index(empty_output)]
        return sum(name in outputs for name in earlier)

    def restore_ports(self, proto: onnx.ModelProto) -> None:
        """So that the file takes the feeds that the original took, and gives the same outputs."""
        graph = proto.graph
        self._restore_empty_outputs(graph)
        self._restore_sequences(graph)
        for position, name in enumerate(self.declared):
            if name in self.unused:
                graph.input.insert(position, self._as_set_aside(name))
        if self.empty_state:
            metadata = metadata_of(proto)
            record_state(metadata, state_pairs(metadata) | self.empty_state)
            helper.set_model_props(proto, metadata)

    def _as_set_aside(self, name: str) -> onnx.ValueInfoProto:
        """An input that is unused for being empty must not be given elements."""
        value = onnx.ValueInfoProto()
        value.CopyFrom(self.declared[name])
        for size, held in zip(value.type.tensor_type.shape.dim, self.unused[name], strict=False):
            if held == 0:
                size.dim_value = 0
        return value

    def _restore_empty_outputs(self, graph: onnx.GraphProto) -> None:
        for name, kind in self.empty_outputs.items():
            stated = declared_dtype(self.declared[name]) if name in self.declared else None
            output = helper.make_tensor_value_info(
                name, element_type(kind.dtype if stated is None else stated), kind.shape
            )
            compute_empty(graph, output, self.shape(name))
            graph.output.insert(self.place_of(name, [value.name for value in graph.output]), output)

    def _restore_sequences(self, graph: onnx.GraphProto) -> None:
        for name, items in self.sequences.items():
            names = [value.name for value in graph.output]
            if not set(items) <= set(names):  # A pass has changed the outputs.
                continue
            first = names.index(items[0])
            kind = graph.output[first].type.tensor_type.elem_type
            graph.node.append(helper.make_node("SequenceConstruct", items, [name], name))
            for item in reversed(items):
                del graph.output[names.index(item)]
            graph.output.insert(first, helper.make_tensor_sequence_value_info(name, kind, None))

    def restore_types(self, model: Editor) -> None:
        """Casts at the edges of a model whose inputs or outputs were not float32."""
        for value in {id(value): value for value in (*model.inputs, *model.outputs)}.values():
            original = self.declared.get(value.name)
            if original is None or value.dtype != np.float32:
                continue
            kind = original.type.tensor_type.elem_type
            if kind not in OTHER_FLOATS:
                continue
            # The value that users see takes over the name.
            outer = model.variable(value.name, value.shape, declared_dtype(original))
            outer.name, value.name = value.name, outer.name
            if producer(value):
                model.add_node("Cast", [value], [outer], "Cast", to=kind)
            else:
                model.add_node("Cast", [outer], [value], "Cast", to=onnx.TensorProto.FLOAT)
            model.graph.inputs = [outer if other is value else other for other in model.inputs]
            model.graph.outputs = [outer if other is value else other for other in model.outputs]


def require_computed(key: str, names: Sequence[str], computed: Collection[str]) -> None:
    """`names` are the tensors under that key of the config."""
    for name in names:
        if name not in computed:
            advice = did_you_mean(name, computed)
            if len(advice) >= _LONGEST_ADVICE:
                advice = "A viewer such as Netron shows the names."
            raise QonnxError(f'{key}: no node of the model computes "{name}". {advice}')
        if names.count(name) > 1:
            raise QonnxError(f'{key}: "{name}" is listed twice.')


def cut(model: Editor, names: Sequence[str]) -> None:
    """Makes these values the outputs, and drops the inputs that they do not depend on."""
    values = {name: value for name, value in model.graph.tensors().items() if producer(value)}
    require_computed("outputs", names, values)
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
        is_batch = [_is_batch(axis, size, batch_names) for axis, size in enumerate(declared)]
        value.shape = _fixed_shape(value, shapes.get(value.name), is_batch)
        check_size(value)
        found = [axis for axis in range(len(declared)) if is_batch[axis] and value.shape[axis] == 1]
        if found:
            named = [axis for axis in found if _is_called_batch(declared[axis])]
            axes[value.name] = named[0] if named else found[0]
    # Values behind an operator that we do not know have only their declared shapes.
    for node in walk(model.graph):
        for value in node.outputs:
            if axes and value.shape and not isinstance(value.shape[0], int):
                value.shape[0] = 1
    return axes


def _is_batch(axis: int, size: int | str | None, batch_names: set[str]) -> bool:
    """`batch_names` are the names of the inputs' first axes."""
    if isinstance(size, int):
        return False
    return axis == 0 or size in batch_names or _is_called_batch(size)


def _is_called_batch(size: int | str | None) -> bool:
    return "batch" in str(size).lower()


def _fixed_shape(value: Value, given: Sequence[int] | None, is_batch: list[bool]) -> list[int]:
    declared = value.shape
    if given is None:
        sizes = [1 if batch else size for size, batch in zip(declared or [], is_batch, strict=True)]
        if declared is None or not all(isinstance(size, int) for size in sizes):
            raise QonnxError(
                f'the input "{value.name}" has {_shown(value)}. Fix its sizes with `inputs:`, or give calibration data.'
            )
        return sizes
    if not _fits(given, declared) or min(given, default=1) < 1:
        raise _misfit(value, given)
    return [int(size) for size in given]


def _shown(value: Value) -> str:
    if value.shape is None:
        return "no declared shape"
    return f"the shape [{', '.join(str(size or '?') for size in value.shape)}]"


def _misfit(value: Value, given: Sequence[int]) -> QonnxError:
    return QonnxError(f'the input "{value.name}" has {_shown(value)}, so it cannot be {list(given)}.')


def _fits(given: Sequence[int], declared: Sequence[int | str | None] | None) -> bool:
    if declared is None:
        return True
    if len(given) != len(declared):
        return False
    return all(old == new for old, new in zip(declared, given, strict=True) if isinstance(old, int))
