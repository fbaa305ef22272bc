"""The lowest opset that holds a model, and writing the model for it."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import onnx
from onnx import helper

from qonnx_tools.errors import QonnxError
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.graph.nodes import Node, Value, describe, walk
from qonnx_tools.graph.older_forms import older_form
from qonnx_tools.graph.reader import ONNX_DOMAINS, read_attribute
from qonnx_tools.graph.spelling import can_spell_out, spell_out
from qonnx_tools.graph.writer import OPSET, element_type, schema_of

if TYPE_CHECKING:
    from qonnx_tools.graph.model import Model

LOWEST_OPSET = 13
"""The first with a scale for each channel."""
WIDE_OPSET = 21
"""The first whose quantizers take 16 and 4 bits."""

_NEWER_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(op, "reduction", kind): 18 for op in ("ScatterElements", "ScatterND") for kind in ("max", "min")},
}
"""Schemas do not list the values that an attribute may have."""

_CHANGED_MEANING = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16}
"""Before these opsets, the same node means something else. Only an older form may be written there."""


class _Need(NamedTuple):
    opset: int
    what: str
    """The part of a node that came with that opset."""


def require_opset(model: "Model", opset: int) -> None:
    """Raises for the node that needs the latest opset, unless the model can be written for this one."""
    source_opset = _source_opset(model)
    nodes = [node for node in walk(model.graph) if not can_spell_out(node)]
    needs = [(need, node) for node in nodes for need in _needs(node, source_opset) if need.opset > opset]
    if not needs:
        return
    need, node = max(needs, key=lambda found: found[0].opset)
    raise QonnxError(
        f"`opset: {opset}` cannot hold {describe(node)}: {need.what} came with opset {need.opset}. Set"
        f" `opset: {need.opset}`, or leave the key out to get the lowest that holds the model."
    )


def lower_opset(model: "Model", opset: int | None) -> int:
    """Rewrites the model for this opset, or else for the lowest that holds it, which it returns.

    The model can then only be written: its nodes no longer fit the schemas that shapes are inferred by.
    """
    source_opset = _source_opset(model)
    if opset is None:
        opset = max((_lowest(node, source_opset) for node in walk(model.graph)), default=LOWEST_OPSET)
    else:
        require_opset(model, opset)
        _spell_out_newer(model, opset)
    for scope, node in model.walk():
        if not node.domain:
            if (form := older_form(node)) and opset < form.until:
                form.rewrite(scope, node)
            _drop_unknown_parts(node, opset)
    return opset


def declare_opset(proto: onnx.ModelProto, opset: int) -> None:
    """With the IR version of its day, since importers refuse a later one than they know."""
    for entry in proto.opset_import:
        if entry.domain in ONNX_DOMAINS:
            entry.version = opset
    proto.ir_version = helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True)


def _source_opset(model: "Model") -> int:
    domains = model.interface.domains
    return next((domains[domain] for domain in ONNX_DOMAINS if domain in domains), OPSET)


def _spell_out_newer(model: "Model", opset: int) -> None:
    source_opset = _source_opset(model)
    for scope, node in model.walk():
        if _lowest(node, source_opset) > opset:
            parts = spell_out(scope, node)
            float_steps = FloatSteps.of(model.metadata)
            if node.name in float_steps:
                float_steps.including(part.name for part in parts).record(model.metadata)
    model.tidy()


def _lowest(node: Node, source_opset: int) -> int:
    return max((need.opset for need in _needs(node, source_opset)), default=LOWEST_OPSET)


@cache
def _schemas(op: str) -> dict[int, Any]:
    """For each opset that may be written and has the operator."""
    found = {opset: schema_of(op, opset) for opset in range(LOWEST_OPSET, OPSET + 1)}
    return {opset: schema for opset, schema in found.items() if schema}


def _needs(node: Node, source_opset: int) -> Iterator[_Need]:
    """A node of another domain, or of no schema, is written as it is."""
    schemas = {} if node.domain else _schemas(node.op)
    if OPSET not in schemas:
        return
    form = older_form(node)
    if form and node.op == "CastLike":
        schemas = _schemas("Cast")
    replaced = form.replaces if form else ()
    if node.op == "Split" and source_opset < 18:  # Loading added that attribute, so the parts are even.
        replaced = ("num_outputs",)
    yield _Need(min(schemas), "this operator")
    if form is None and node.op in _CHANGED_MEANING:
        yield _Need(_CHANGED_MEANING[node.op], "this form of the operator")
    for key, value in node.attrs.items():
        if key in schemas[OPSET].attributes and key not in replaced and not _is_default(node, key):
            yield _Need(min(opset for opset in schemas if key in schemas[opset].attributes), f'its attribute "{key}"')
        if isinstance(value, str) and (since := _NEWER_VALUES.get((node.op, key, value))):
            yield _Need(since, f'its {key} "{value}"')
    for side, values in (("inputs", node.inputs), ("outputs", node.outputs)):
        for index, value in enumerate(values):
            parameter = _parameter(schemas[OPSET], side, index)
            if value.name and parameter and parameter.name not in replaced:
                yield from _needs_of_value(schemas, side, index, value, source_opset)


def _needs_of_value(schemas: dict[int, Any], side: str, index: int, value: Value, source_opset: int) -> Iterator[_Need]:
    parameters = {opset: _parameter(schema, side, index) for opset, schema in schemas.items()}
    types = {opset: parameter.types for opset, parameter in parameters.items() if parameter}
    yield _Need(min(types), f'its {side.removesuffix("s")} "{parameters[OPSET].name}"')
    if value.dtype is None:
        # It may be no tensor. The source has shown an opset that takes it.
        latest = min(max(source_opset, min(types)), OPSET)
        containers = {kind for kind in types[latest] if not kind.startswith("tensor") and "tensor(float)" in kind}
        yield _Need(min(opset for opset in types if containers <= types[opset]), f'the type of "{value.name}"')
        return
    kind = onnx.TensorProto.DataType.Name(element_type(value.dtype)).lower()
    taking = [opset for opset in types if f"tensor({kind})" in types[opset]]
    yield _Need(min(taking, default=OPSET), f"its type {kind}")


def _parameter(schema: Any, side: str, index: int) -> Any:
    """The formal input or output, or None if the schema has none there."""
    formal = getattr(schema, side)
    if index < len(formal):
        return formal[index]
    is_variadic = formal and formal[-1].option == onnx.defs.OpSchema.FormalParameterOption.Variadic
    return formal[-1] if is_variadic else None


def _is_default(node: Node, key: str) -> bool:
    default = _schemas(node.op)[OPSET].attributes[key].default_value
    return bool(default.type) and bool(node.attrs[key] == read_attribute(default))


def _drop_unknown_parts(node: Node, opset: int) -> None:
    """What the opset lacks can by now only be an attribute that changes nothing, or an input that is left out."""
    schemas = _schemas(node.op)
    if opset not in schemas or OPSET not in schemas:
        return
    newer = set(schemas[OPSET].attributes) - set(schemas[opset].attributes)
    node.attrs = {key: value for key, value in node.attrs.items() if key not in newer}
    while len(node.inputs) > schemas[opset].max_input:
        node.inputs.pop()
