"""Walking a QDQ graph, node by node."""

from functools import partial

import numpy as np
import onnx

from qonnx_tools.graph import Model, Node, evaluate_node, is_op, present
from qonnx_tools.graph.float_steps import FloatSteps
from qonnx_tools.graph.input_ports import keeps_signs
from qonnx_tools.graph.postprocessing import detach
from qonnx_tools.lower.energies import lower_energy, lower_float_energy
from qonnx_tools.lower.float_steps import (
    FloatStepsError,
    has_float_form,
    is_float_step,
    lower_in_float,
    require_exact_inputs,
)
from qonnx_tools.lower.histories import History, RetypedHistoryError, lower_with_histories, unquantized_histories
from qonnx_tools.lower.ports import bind_input, program_of, with_byte_inputs
from qonnx_tools.lower.postprocessing import program_with_postprocessing
from qonnx_tools.ops import Role, operator_for, traits, unsupported_error
from qonnx_tools.ops.affine import fold_affine, is_affine
from qonnx_tools.ops.elementwise import is_elementwise, lower_elementwise
from qonnx_tools.ops.lowering import Constant, Lowering, RefusalError, View
from qonnx_tools.ops.lowering.context import FloatInputError
from qonnx_tools.ops.lowering.provenance import AS_INTEGERS
from qonnx_tools.ops.operator import activations, is_constant, is_float
from qonnx_tools.ops.postprocessing.region import find_postprocessing, inputs_of
from qonnx_tools.ops.registry import role_of, why_unsupported
from qonnx_tools.ops.spectra import fuse_spectra
from qonnx_tools.program import Program, verify


def lower(proto: onnx.ModelProto) -> Program:
    """The program of a QDQ model, ours or another tool's, before any optimization."""
    model = Model.from_proto(proto)
    if last := find_postprocessing(model):
        model.postprocessing = detach(model, last, inputs_of(last))
    fuse_spectra(model)
    float_steps = FloatSteps.of(model.metadata)
    float_inputs: set[str] = set()
    histories = list(unquantized_histories(model))
    while True:
        try:
            return _lower_model(model, float_steps, float_inputs, histories)
        except RetypedHistoryError:
            continue
        except FloatStepsError as error:
            float_steps = float_steps.including(error.names)
        except FloatInputError as error:
            float_inputs.add(error.name)


def _lower_model(model: Model, float_steps: FloatSteps, float_inputs: set[str], histories: list[History]) -> Program:
    lowering = Lowering(model, partial(_lower_nodes, float_steps, histories))
    for value in model.inputs:
        bind_input(value, lowering, as_floats=float_steps.is_all or value.name in float_inputs)
    for history in histories:
        history.bind(lowering)
    lowering.lower_nodes(model.nodes)
    lowering.in_float = float_steps.is_all
    program = program_of(lowering) if model.postprocessing is None else program_with_postprocessing(lowering)
    if not keeps_signs(model.metadata):
        program = with_byte_inputs(program)
    verify(program)
    return program


def _lower_nodes(float_steps: FloatSteps, histories: list[History], nodes: list[Node], lowering: Lowering) -> None:
    refusals = []
    for node in nodes:
        lowering.name = node.name
        try:
            if all(map(lowering.knows, node.inputs)):
                lower_node = partial(_lower_somehow, node, float_steps, lowering)
                views = lower_with_histories(node, histories, lowering, lower_node)
                for value, view in zip(node.outputs, views, strict=False):
                    lowering.bind(value, view)
                _trace_codes(node, lowering)
            elif not is_elementwise(node) and (reason := why_unsupported(node)):
                raise RefusalError(reason)
        except RefusalError as refusal:
            refusals.append((node, str(refusal)))
    if refusals:
        raise unsupported_error(refusals)


def _lower_somehow(node: Node, float_steps: FloatSteps, lowering: Lowering) -> list[View]:
    """What has no integer form as it stands becomes a float step."""
    lowering.in_float = is_float_step(node, float_steps, lowering)
    if node.name not in float_steps and (energy := lower_float_energy(node, lowering)):
        return [energy]
    if not lowering.in_float:
        try:
            return _lower_node(node, lowering)
        except RefusalError:
            if not has_float_form(node):
                raise
            lowering.in_float = True
    require_exact_inputs(node, float_steps, lowering)
    return _lower_node(node, lowering)


def _lower_node(node: Node, lowering: Lowering) -> list[View]:
    operator = operator_for(node)
    if all(lowering.view(value).is_constant for value in activations(node)):
        gives_tensors = all(value.dtype is not None for value in present(node.outputs))
        if gives_tensors and (not operator or operator.role not in (Role.MOVE, Role.LOOP)):
            return _fold(node, lowering)
    elif lowering.in_float and operator:
        return lower_in_float(node, operator, lowering)
    elif energy := lower_energy(node, lowering):
        return [energy]
    elif is_affine(node) and (folded := fold_affine(node, lowering)):
        return [folded]
    elif is_elementwise(node) and (chained := lower_elementwise(node, lowering)):
        return [chained]
    if (reason := why_unsupported(node)) or not operator:
        raise RefusalError(reason)
    return operator.lower(node, lowering)


def _fold(node: Node, lowering: Lowering) -> list[View]:
    """Arithmetic on quantized constants, which loading a model leaves alone."""
    results = evaluate_node(node, [lowering.constant(value) for value in node.inputs])
    return [View.of(Constant(result.astype(np.float64))) for result in results]


def _trace_codes(node: Node, lowering: Lowering) -> None:
    """For a node that was just lowered. Quantizers, loops and branches have traced their own results."""
    givens = [lowering.view(value) for value in present(node.inputs) if not is_float(value) and not is_constant(value)]
    if not givens:
        return
    if is_op(node, "Cast") and is_float(node.outputs[0]):
        lowering.provenance.read(givens[0], AS_INTEGERS)
    elif (copied := traits.copied_inputs(node)) and not is_float(node.outputs[0]):
        lowering.provenance.inherit(lowering.view(node.outputs[0]), (lowering.view(node.inputs[n]) for n in copied))
    elif _keeps_codes(node):
        for result in present(node.outputs):
            lowering.provenance.inherit(lowering.view(result), givens)


def _keeps_codes(node: Node) -> bool:
    """Whether each integer that the node gives is one that it was given, or a constant."""
    if is_op(node, "Cast"):
        return np.can_cast(node.inputs[0].dtype, node.outputs[0].dtype)
    return role_of(node) is Role.MOVE or is_op(node, "Clip", "Max", "Min", "Relu")
