"""Exporting a PyTorch module or exported program."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import onnx

from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.frontends.comparison import Step, check_export, probe_sets
from qonnx_tools.frontends.explicit_state import declare_state, state_names
from qonnx_tools.frontends.exported import tidy
from qonnx_tools.frontends.frameworks import EXPORT_FAILURE, REPLACE_LAYER, explained, require
from qonnx_tools.frontends.torch_programs import layer_of, refuse_training, untranslated_node
from qonnx_tools.frontends.torch_state import Slot, changing_slots, hidden_state, restored, with_explicit_state
from qonnx_tools.frontends.usage import Usage
from qonnx_tools.graph.nodes import ORIGIN_KEY
from qonnx_tools.graph.state import recorded_state

_NOT_AFTER_EVAL = "It stays so after eval(). Make it follow `self.training`, or take it out."
_TRACED_TOO_EARLY = "Call model.eval() before torch.export.export(). If it stays so after that, take it out."
_FIT_EXAMPLE = "Give example inputs of the shapes and types that the model takes."
_MAKE_TRACEABLE = (
    "A trace cannot follow Python code that depends on a tensor's values. Write that with tensor operations, such as"
    " torch.where, or compute it outside the model."
)


def export_module(module: Any, example_inputs: Any, place: str, usage: Usage) -> onnx.ModelProto:
    require(place, "torch", "onnxscript")
    import torch
    from torch.utils._pytree import tree_map_only

    if isinstance(module, torch.jit.ScriptModule):
        raise QonnxError(
            f"{place}: is TorchScript, which torch.export cannot trace. Give the module that it was made from, or the"
            ' file that this writes: torch.onnx.export(module, (example,), "model.onnx", dynamo=False).'
        )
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
    with explained(place, EXPORT_FAILURE, REPLACE_LAYER), _evaluating(module):
        return _Export(module, (arguments, keywords), place).checked(None, usage)


def export_program(program: Any, place: str, usage: Usage) -> onnx.ModelProto:
    require(place, "torch", "onnxscript")
    if program.example_inputs is None:
        raise QonnxError(f"{place}: has no example inputs to check its export with. Save it with them.")
    with explained(place, EXPORT_FAILURE, REPLACE_LAYER):
        refuse_training(program, place, _TRACED_TOO_EARLY)
        return _Export(program.module(), program.example_inputs, place).checked(program, usage)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """eval() may do anything, such as merging weights. train() is its way back, and the snapshot mends the rest."""
    was_training = module.training
    with restored(module):
        try:
            module.eval()
        except NotImplementedError:  # The module of an exported program has the mode that it was traced in.
            was_training = False
        try:
            yield
        finally:
            if was_training:
                module.train()


class _Export:
    def __init__(self, module: Any, example: tuple[tuple[Any, ...], dict[str, Any]], place: str) -> None:
        import torch
        from torch.utils._pytree import tree_flatten

        self._module = module
        self._place = place
        self._leaves, self._structure = tree_flatten(example)
        self._tensors = [leaf.detach() for leaf in self._leaves if torch.is_tensor(leaf)]
        self._layers = {id(part): name for name, part in module.named_modules() if name}

    def checked(self, program: Any, usage: Usage) -> onnx.ModelProto:
        """`program` is the module's trace, if it has one already."""
        import torch

        example = [tensor.numpy() for tensor in self._tensors]
        probes = probe_sets([array.shape for array in example], [array.dtype for array in example])
        with explained(self._place, "cannot be run on its example inputs", _FIT_EXAMPLE, self._layers):
            changing = changing_slots(self._module, lambda: self._run(example))
        state = [slot for slot in changing if torch.is_tensor(slot.value)]
        proto = self._with_state(state, program) if state else None
        if proto is None:
            proto = self._to_onnx(program or self._trace(self._module, *self._arguments(self._tensors)))
            self._tidy(proto, [value.name for value in proto.graph.input], [])
        if program is None:
            self._refuse_hidden_state(state, [*probes[0], example])
        check_export(proto, self._run_all, [[example, *steps] for steps in probes], usage, self._place, self._layers)
        return proto

    def _with_state(self, state: Sequence[Slot], program: Any) -> onnx.ModelProto | None:
        """None if no output depends on it."""
        initial = [slot.value.detach().clone() for slot in state]
        stepping = with_explicit_state(self._module, state, self._call)
        traced = self._trace(stepping, (*self._tensors, *initial), {})
        proto = self._to_onnx(traced, prefix="model.")
        names = [slot.name.replace(".", "_") for slot in state]
        self._tidy(proto, self._input_names(program), names)
        declare_state(proto, [tensor.numpy() for tensor in initial])
        pairs = recorded_state(proto)
        results = traced.graph.output_node().args[0][-len(state) :]
        for slot, name, before, result in zip(state, state_names(names)[0], initial, results, strict=True):
            after = result.meta["val"]
            if name in pairs and (after.shape, after.dtype) != (before.shape, before.dtype):
                raise QonnxError(
                    f'{self._place}: "{slot.name}" starts as {before.dtype} {list(before.shape)}, and is {after.dtype}'
                    f" {list(after.shape)} after a call. State cannot change so: start it as what it becomes."
                )
        return proto if pairs else None

    def _input_names(self, program: Any) -> list[str]:
        """Those of the arguments of `forward`, which the module with explicit state does not have."""
        import torch
        from torch.utils._pytree import tree_flatten_with_path

        if program:
            specs = program.graph_signature.input_specs
            given = [spec.arg for spec in specs if spec.kind.name == "USER_INPUT"]
            return [each.name for each in given if isinstance(each, torch.export.graph_signature.TensorArgument)]
        arguments, keywords = self._arguments(self._tensors)
        named = inspect.signature(self._module.forward).bind_partial(*arguments).arguments | keywords
        leaves = tree_flatten_with_path(dict(named))[0]
        return ["_".join(str(key).strip("[]'.") for key in path) for path, leaf in leaves if torch.is_tensor(leaf)]

    def _refuse_hidden_state(self, state: Sequence[Slot], steps: Sequence[Step]) -> None:
        """On the first two of the steps that the module takes."""
        calls = [partial(self._run, step) for step in islice(filter(self._takes, steps), 2)]
        names = hidden_state(self._module, state, earlier=calls[-1], call=calls[0])
        if names is not None:
            raise QonnxError(
                f"{self._place}: its outputs depend on earlier calls through {some_of(names) or 'a Python object'},"
                " which a trace would hold constant. Keep that in a tensor: call register_buffer() in __init__"
                " with its start value, update the buffer in forward, and choose by it with torch.where."
            )

    def _takes(self, step: Step) -> bool:
        try:
            self._run_all([step])
        except (IndexError, RuntimeError, ValueError, AssertionError):
            return False
        return True

    def _trace(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        import torch

        with explained(self._place, "cannot be traced", _MAKE_TRACEABLE, self._layers), restored(module):
            program = torch.export.export(module, arguments, keywords)
        refuse_training(program, self._place, _NOT_AFTER_EVAL, "" if module is self._module else "model.")
        return program

    def _to_onnx(self, program: Any, prefix: str = "") -> onnx.ModelProto:
        """`prefix` is what the program puts before the names of the user's layers."""
        import torch

        try:
            proto: onnx.ModelProto = torch.onnx.export(program, dynamo=True, verbose=False).model_proto
        except torch.onnx.OnnxExporterError as error:
            if node := untranslated_node(program, error):
                raise QonnxError(
                    f"{self._place}: {layer_of(node, prefix)} has no ONNX form. {REPLACE_LAYER}"
                ) from error
            raise
        for node in proto.graph.node:
            scopes = {entry.key: entry.value for entry in node.metadata_props}.get("pkg.torch.onnx.name_scopes", "[]")
            layers = [name.removeprefix(prefix) for name in ast.literal_eval(scopes)[:-1] if name.startswith(prefix)]
            if layers and layers[-1]:  # The exporter's names for its nodes do not tell.
                node.metadata_props.add(key=ORIGIN_KEY, value=f'the layer "{layers[-1]}"')
        return proto

    def _tidy(self, proto: onnx.ModelProto, inputs: Sequence[str], state: Sequence[str]) -> None:
        count = len(proto.graph.output) - len(state)
        outputs = ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
        state_inputs, state_outputs = state_names(state)
        tidy(proto, [*inputs, *state_inputs], [*outputs, *state_outputs], self._place)

    def _arguments(self, tensors: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        import torch
        from torch.utils._pytree import tree_unflatten

        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self._leaves]
        arguments, keywords = tree_unflatten(filled, self._structure)
        return arguments, keywords

    def _call(self, tensors: Sequence[Any]) -> list[Any]:
        import torch
        from torch.utils._pytree import tree_leaves

        arguments, keywords = self._arguments(tensors)
        return [leaf for leaf in tree_leaves(self._module(*arguments, **keywords)) if torch.is_tensor(leaf)]

    def _run(self, step: Step) -> list[Any]:
        """The results are copies, as a module may return a buffer that the next call writes."""
        import torch

        with torch.no_grad():
            return [result.detach().clone() for result in self._call([torch.tensor(array) for array in step])]

    def _run_all(self, steps: Sequence[Step]) -> list[Step]:
        with restored(self._module):
            return [[result.numpy() for result in self._run(step)] for step in steps]
