"""Applying rules until none has anything left to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from qonnx_tools.graph import Model, Node, describe, has_shape, present
from qonnx_tools.passes.log import PassLog

MAX_SWEEPS = 32
"""Real models settle in three or four. Every sweep leaves a correct graph, so stopping early is safe."""


@dataclass(frozen=True)
class Kept:
    """Why a rule left a node that it is meant for."""

    reason: str


Rule = Callable[[Model, Node], str | Kept | None]
"""Returns what it changed, why it changed nothing, or None for a node that is not its business."""


_AnyRule = TypeVar("_AnyRule", bound=Callable[..., object])
_for_any_size: set[object] = set()


def for_any_size(rule: _AnyRule) -> _AnyRule:
    """Declares that a rule, or a class of rules, also holds where shapes are only an example. No other runs there."""
    _for_any_size.add(rule)
    return rule


def _holds_for_any_size(rule: Rule) -> bool:
    function = rule.func if isinstance(rule, partial) else rule
    return function in _for_any_size or type(function) in _for_any_size


def rewrite(model: Model, rules: Sequence[Rule], log: PassLog, foreign_rules: Sequence[Rule] = ()) -> None:
    """Sweeps the graph in order, and then each body within it.

    A node of another domain than ONNX's meets only `foreign_rules`, which must not go by an operator's name.
    """
    if model.has_open_sizes:
        rules = list(filter(_holds_for_any_size, rules))
        foreign_rules = list(filter(_holds_for_any_size, foreign_rules))
    for _ in range(MAX_SWEEPS):
        model.tidy()
        before = len(log.changes)
        refusals = []
        for node in model.nodes:
            refusals += _visit(model, node, foreign_rules if node.domain else rules, log)
        if len(log.changes) == before:
            for subject, reason in refusals:
                log.kept(subject, reason)
            break
    for node in model.nodes:
        for body in model.bodies(node):
            rewrite(body, rules, log, foreign_rules)


def _visit(model: Model, node: Node, rules: Sequence[Rule], log: PassLog) -> list[tuple[str, str]]:
    """Returns the subject and the reason of each refusal."""
    if not _is_open_to_rules(node):
        return []
    refusals = []
    subject = describe(node)
    for rule in rules:
        outcome = rule(model, node)
        if isinstance(outcome, Kept):
            refusals.append((subject, outcome.reason))
        elif outcome:
            log.changed(subject, outcome)
            if not _is_open_to_rules(node):
                break
    return refusals


def _is_open_to_rules(node: Node) -> bool:
    """Not a node that an earlier rule dropped, or one whose shapes depend on the data."""
    return bool(node.outputs) and all(map(has_shape, present([*node.inputs, *node.outputs])))
