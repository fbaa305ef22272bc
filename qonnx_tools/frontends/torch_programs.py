"""Looking into the nodes of a traced PyTorch program."""

import re
from collections.abc import Iterator
from typing import Any

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.frameworks import causes

_RANDOM = re.compile(r"aten::(rand|bernoulli|normal|uniform|multinomial|exponential|poisson)")


def _nodes(program: Any) -> Iterator[Any]:
    """Branches and `no_grad` blocks are graphs of their own."""
    for part in program.graph_module.modules():
        if hasattr(part, "graph"):
            yield from part.graph.nodes


def layer_of(node: Any, prefix: str = "") -> str:
    """How messages name a node. `prefix` is what the program puts before the names of the user's layers."""
    operation = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    paths = [
        path.removeprefix(prefix) for path, _ in (node.meta.get("nn_module_stack") or {}).values() if prefix in path
    ]
    return f'{operation} in the layer "{paths[-1]}"' if paths and paths[-1] else f"{operation} in the model's forward"


def refuse_training(program: Any, place: str, remedy: str, prefix: str = "") -> None:
    """The export of a program traced in training mode would match it, and be of no use. No file states its mode."""
    for node in _nodes(program):
        schema = getattr(node.target, "_schema", None)
        names = [argument.name for argument in getattr(schema, "arguments", ())]
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        operation = getattr(schema, "name", "")
        if _is_training(names, given) or operation.startswith("aten::_batch_norm_with_update"):
            raise QonnxError(f"{place}: {layer_of(node, prefix)} is in training mode. {remedy}")
        if _RANDOM.match(operation):
            raise QonnxError(f"{place}: {layer_of(node, prefix)} is random, as in training mode. {remedy}")


def _is_training(names: list[str], given: dict[str, Any]) -> bool:
    if "running_mean" in names:  # A normalization without running statistics uses those of its input in either mode.
        return given.get("running_mean") is not None and bool(given.get("training") or given.get("use_input_stats"))
    if "momentum" in names:
        return False
    return any(given.get(name) for name in ("train", "training", "dropout_p"))


def untranslated_node(program: Any, error: BaseException) -> Any:
    """The node that the ONNX exporter's error is about, if it names one."""
    for cause in causes(error):
        if found := re.search(r"translating node %(\w+) .*?target=[\w.]*?(\w+\.\w+)\]", str(cause)):
            name, target = found.groups()
            alike = [node for node in _nodes(program) if str(node.target).endswith(target)]
            return next((node for node in alike if node.name == name), alike[0] if alike else None)
    return None
