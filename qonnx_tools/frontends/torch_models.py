"""Exporting a PyTorch module or exported program."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.comparison import Step, confirm_export, probes
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import explained, require
from qonnx_tools.frontends.usage import Usage

_FAILURE = "cannot be exported to ONNX"
_REMEDY = "Replace the layer at fault, or compute it outside the model."


def export_module(module: Any, example_inputs: Any, place: str, usage: Usage) -> onnx.ModelProto:
    require(place, "torch", "onnxscript")
    import torch
    from torch.utils._pytree import tree_map_only

    if example_inputs is None:
        raise QonnxError(f"{place}: needs example_inputs, such as torch.zeros(1, 3, 32, 32), to be traced with.")
    given = tree_map_only(
        np.ndarray,
        lambda array: torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None),
        example_inputs,
    )
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if isinstance(given, Mapping):
        keywords = dict(given)
    elif isinstance(given, tuple | list):
        arguments = tuple(given)
    else:
        arguments = (given,)
    with explained(place, _FAILURE, _REMEDY), _evaluating(module):
        return _export(torch.export.export(module, arguments, keywords), module, place)


def export_program(program: Any, place: str, usage: Usage) -> onnx.ModelProto:
    require(place, "torch", "onnxscript")
    if program.example_inputs is None:
        raise QonnxError(f"{place}: has no example inputs to check its export with. Save it with them.")
    with explained(place, _FAILURE, _REMEDY):
        return _export(program, program.module(), place)


def _export(program: Any, source: Any, place: str) -> onnx.ModelProto:
    import torch
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

    _refuse_training(program, place)
    leaves, structure = tree_flatten(program.example_inputs)

    def run(step: Step) -> Step:
        arrays = iter(step)
        filled = [torch.tensor(next(arrays)) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        arguments, keywords = tree_unflatten(filled, structure)
        with torch.no_grad():
            return [leaf.numpy() for leaf in tree_leaves(source(*arguments, **keywords)) if torch.is_tensor(leaf)]

    proto: onnx.ModelProto = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
    count = len(proto.graph.output)
    outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
    tidy(proto, [value.name for value in proto.graph.input], outputs, place)
    example = [leaf.detach().numpy() for leaf in leaves if torch.is_tensor(leaf)]
    steps = [example, *probes([array.shape for array in example], [array.dtype for array in example])]
    confirm_export(proto, steps, [run(step) for step in steps], place)
    return proto


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        # Not eval(), which the module of an exported program refuses.
        for part, _ in modes:
            part.training = False
        yield
    finally:
        for part, training in modes:
            part.training = training


def _refuse_training(program: Any, place: str) -> None:
    """The export of a program traced in training mode would match it, and be of no use."""
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in getattr(schema, "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        if given.get("train") or (given.get("training") and given.get("running_mean") is not None):
            raise QonnxError(
                f'{place}: "{node.name}" is in training mode. Call model.eval() before torch.export.export().'
            )
