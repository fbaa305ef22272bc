"""The `unify_recurrence` pass."""

from functools import partial
from typing import ClassVar

from qonnx_tools.graph import Model, describe, is_op
from qonnx_tools.passes.base import Context, Pass
from qonnx_tools.passes.log import PassLog
from qonnx_tools.passes.recurrence import gates
from qonnx_tools.passes.recurrence.loops import loop_to_scan
from qonnx_tools.passes.recurrence.operators import layer_to_scan
from qonnx_tools.passes.recurrence.results import read_final_states
from qonnx_tools.passes.recurrence.single import wrap_single_step
from qonnx_tools.passes.recurrence.unrolled import roll_cells
from qonnx_tools.passes.rules import cleanup, folding, layout
from qonnx_tools.passes.rules.driver import Kept, Rule, rewrite
from qonnx_tools.passes.rules.revisions import KEEPS_RECURRENT_LAYERS
from qonnx_tools.passes.rules.sets import FIND_LAYERS


class UnifyRecurrence(Pass):
    """Write RNN, GRU and LSTM nodes, counted loops and unrolled cells as `Scan`s that can be quantized.

    Where only what gets faster in onnxruntime is quantized, just the loops are rewritten: it runs the others several
    times faster as they are.
    """

    quantizes: ClassVar[bool] = True

    def apply(self, model: Model, context: Context) -> None:
        log = context.log
        if model.has_open_sizes:  # The Scans that it builds have fixed sizes.
            return
        if keeps_recurrent_layers(context):
            if not any(is_op(node, "Loop") for node in model.nodes):
                return
            _replace_each(model, loop_to_scan, log)
        else:
            roll_cells(model, log)
            wrap_single_step(model, log)
            _replace_each(model, loop_to_scan, log)
            _replace_each(model, partial(layer_to_scan, revision=context.revision), log)
            if log.changes:  # So a run for onnxruntime that loads this one's statistics rewrites the model alike.
                context.revision = min(context.revision, KEEPS_RECURRENT_LAYERS - 1)
        if not any(is_op(node, "Scan") for node in model.nodes):
            return
        for scan in read_final_states(model):
            log.changed(scan, "its last step is read from its state")
        model.refresh()
        _replace_each(model, loop_to_scan, PassLog(log.name))  # Drops the sequences that nothing reads any more.
        rewrite(model, [cleanup.eliminate_no_op, layout.merge_reshapes], PassLog(log.name))
        for scan in (node for node in model.nodes if is_op(node, "Scan")):
            (body,) = model.bodies(scan)
            if changes := _shape_cell(body):
                log.changed(scan, f"its cell is rearranged in {changes} steps")


def keeps_recurrent_layers(context: Context) -> bool:
    return context.only_faster and context.revision >= KEEPS_RECURRENT_LAYERS


def _replace_each(model: Model, rule: Rule, log: PassLog) -> None:
    """Unlike `rewrite`, this also takes nodes whose results have a shape only once they are replaced."""
    for node in model.nodes:
        subject = describe(node)
        outcome = rule(model, node) if not node.domain else None
        if isinstance(outcome, Kept):
            log.kept(subject, outcome.reason)
        elif outcome:
            log.changed(subject, outcome)
            model.refresh()


def _shape_cell(body: Model) -> int:
    log = PassLog("")
    tidying: list[Rule] = [
        *FIND_LAYERS,
        layout.merge_reshapes,
        folding.fold_bias,
        cleanup.EliminateCommonSubexpressions(),
    ]
    rewrite(body, [*tidying, gates.split_product, gates.join_products, gates.shorten_mix], log)
    rewrite(body, [gates.stack_gates], log)
    rewrite(body, [gates.balance_inputs], log)
    return len(log.changes)
