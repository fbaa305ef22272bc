"""Giving each call of a local function a copy of its own, which means the same wherever it is inlined.

onnx's inliner drops the defaults of attributes, and refuses a function that imports another opset than the model.
"""

from collections.abc import Iterable, Iterator, Mapping

import onnx
from onnx import helper

from qonnx_tools.graph.custom import CUSTOM_OPERATORS
from qonnx_tools.graph.opsets import opset_of, version_of
from qonnx_tools.graph.reader import NODE_OPSET_KEY, ONNX_DOMAINS, bodies_of

Attributes = Mapping[str, onnx.AttributeProto]


def specialize_calls(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which no function has attributes, and all import the model's opsets."""
    result = onnx.ModelProto()
    result.CopyFrom(proto)
    specializer = _Specializer(proto)
    specializer.visit(result.graph.node, specializer.own_opset, {})
    imports = [helper.make_opsetid(*entry) for entry in specializer.versions.items()]
    del result.functions[:]
    result.functions.extend(specializer.copies)
    for importer in (result, *result.functions):
        del importer.opset_import[:]
        importer.opset_import.extend(imports)
    return result


class _Specializer:
    def __init__(self, proto: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
        self.own_opset = opset_of(proto)
        self.versions = {
            entry.domain: entry.version
            for importer in (*proto.functions, proto)
            for entry in importer.opset_import
            if entry.domain not in ONNX_DOMAINS
        }
        # The newest, as an older one may lack an operator. A node that it would change says which is its own.
        self.versions[""] = max(self.own_opset, *map(self._opset_of, proto.functions))
        self.copies: list[onnx.FunctionProto] = []

    def visit(self, nodes: Iterable[onnx.NodeProto], opset: int, given: Attributes) -> None:
        """`given` are the attributes of the function that the nodes are in."""
        for node in nodes:
            for body in bodies_of(node):
                self.visit(body.node, opset, given)
            if any(attribute.ref_attr_name for attribute in node.attribute):
                bound = list(_bound_attributes(node, given))
                del node.attribute[:]
                node.attribute.extend(bound)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                self._call(node, function)
            elif node.domain in ONNX_DOMAINS and version_of(node, opset) != version_of(node, self.versions[""]):
                node.metadata_props.add(key=NODE_OPSET_KEY, value=str(opset))

    def _call(self, node: onnx.NodeProto, function: onnx.FunctionProto) -> None:
        stated = {attribute.name for attribute in node.attribute}
        node.attribute.extend(default for default in function.attribute_proto if default.name not in stated)
        if (node.domain, node.op_type) in CUSTOM_OPERATORS:
            return
        own = onnx.FunctionProto()
        own.CopyFrom(function)
        own.overload = node.overload = str(len(self.copies))
        del own.attribute[:]
        del own.attribute_proto[:]
        self.copies.append(own)
        self.visit(own.node, self._opset_of(function), {attribute.name: attribute for attribute in node.attribute})
        del node.attribute[:]

    def _opset_of(self, function: onnx.FunctionProto) -> int:
        has_own = any(entry.domain in ONNX_DOMAINS for entry in function.opset_import)
        return opset_of(function) if has_own else self.own_opset


def _bound_attributes(node: onnx.NodeProto, given: Attributes) -> Iterator[onnx.AttributeProto]:
    """One that refers to an attribute which is not given is left out, so that its own default holds."""
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound = onnx.AttributeProto()
            bound.CopyFrom(source)
            bound.name = attribute.name
            yield bound
