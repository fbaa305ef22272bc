"""The operators that we know. The modules of this package register theirs; users may add their own."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from typing import TypeVar

from qonnx_tools.graph import Node, register_operator
from qonnx_tools.graph.runtime import RUNTIME_DOMAINS
from qonnx_tools.ops.operator import Operator, Role

OperatorType = TypeVar("OperatorType", bound=type[Operator])
_registered: dict[tuple[str, str], list[Operator]] = {}


def register(family: OperatorType) -> OperatorType:
    """Class decorator. A family from outside this package takes precedence over ours."""
    operator = family()
    for op_type in family.types:
        if family.domain and not (_is_ours(operator) and family.domain in RUNTIME_DOMAINS):
            register_operator(family.domain, op_type, operator.compute)
        known = _registered.setdefault((family.domain, op_type), [])
        known.insert(len(known) if _is_ours(operator) else 0, operator)
        known.sort(key=lambda each: _is_ours(each) and not each.is_special_case)
        known.sort(key=_is_ours)
    return family


def _is_ours(operator: Operator) -> bool:
    return type(operator).__module__.startswith(f"{__package__}.")


@cache
def operators() -> dict[tuple[str, str], list[Operator]]:
    """The families of each domain and operator type."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return _registered


def families_of(node: Node) -> list[Operator]:
    """Those that are registered for the node's type, in order of precedence."""
    return operators().get((node.domain or "", node.op), [])


def operator_for(node: Node) -> Operator | None:
    for operator in families_of(node):
        if operator.matches(node):
            return operator
    return None


def role_of(node: Node) -> Role:
    operator = operator_for(node)
    return operator.role if operator else Role.UNSUPPORTED


def is_float_only(node: Node) -> bool:
    """Whether the node can be a float step, and nothing else."""
    operator = operator_for(node)
    return operator is not None and bool(operator.why_not(node)) and not operator.why_not_float(node)


def why_unsupported(node: Node) -> str | None:
    """The cause and the way out, if the node has neither an integer form nor a float one."""
    operator = operator_for(node)
    if operator is None:
        return "this operator is not supported"
    return operator.why_not(node) and operator.why_not_float(node)
