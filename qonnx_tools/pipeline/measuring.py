"""What the back end would make of a QDQ model, for the passes that work to a budget."""

from collections import Counter, defaultdict
from dataclasses import replace

from qonnx_tools.codegen import Build, Options
from qonnx_tools.codegen.selection.search import nearest_build
from qonnx_tools.config import Settings
from qonnx_tools.graph import Model
from qonnx_tools.lower import lower
from qonnx_tools.passes.base import Cost, Thrift
from qonnx_tools.pipeline.footprint import footprint
from qonnx_tools.program import all_ops
from qonnx_tools.program.ops import Conv, ConvLookup
from qonnx_tools.quantizer.allocation import StoredWeights
from qonnx_tools.targets import PORTABLE

DEFAULT_COST_TARGET = "cortex-m4"
"""What passes weigh costs on when no processor is named, as their result may be compiled for one later."""


def measure(model: Model, settings: Settings, thrift: Thrift | None = None) -> Cost:
    """With no limit on flash. If it cannot be made to fit its RAM, what it takes with the least."""
    program = lower(model.whole().to_proto())
    has_chip_in_mind = settings.flash or settings.ram or settings.memory
    if not settings.writes_c or (settings.target == PORTABLE.name and not has_chip_in_mind):
        settings = settings.model_copy(update={"target": DEFAULT_COST_TARGET})
    priority, is_linked = thrift or Thrift()
    options = Options(settings.optimize, ram=settings.ram, skip_zeros=settings.skip_zeros, flash_priority=priority)
    if settings.flash or settings.ram:  # Otherwise, how the model is called must not change its quantization.
        options = replace(options, keep_inputs=settings.keep_inputs, step_cycles=settings.step_cycles)
    built = nearest_build(program, settings.core, options)
    if options.excess(built.usage).total:
        built = nearest_build(program, settings.core, replace(options, optimize="ram", ram=None))
    node_cycles = Counter[str]()
    for op, time in built.times.items():
        node_cycles[op.name] += time.cycles - time.stalls
    return Cost(
        flash=footprint(built, settings).flash if is_linked else built.flash,
        ram=built.ram,
        cycles=built.cycles,
        node_cycles=node_cycles,
        stalls=built.stalls,
        scratch=built.scratch,
        node_weights=_node_weights(built.uncut or built),
        flash_price=built.flash_price,
    )


def _node_weights(built: Build) -> dict[str, StoredWeights]:
    """Row tiles share their weights, and each phase of a transposed convolution has its own."""
    sizes: defaultdict[str, dict[int, int]] = defaultdict(dict)
    unpacking = Counter[str]()
    found = {}
    for op, runs in all_ops(built.program.steps):
        conv = op.conv if isinstance(op, ConvLookup) else op
        if not isinstance(conv, Conv):
            continue
        kernel = built.kernels[op]
        sizes[op.name][id(conv.weights)] = conv.weights.size
        unpacking[op.name] += runs * kernel.cost.unpacking
        found[op.name] = StoredWeights(
            size=sum(sizes[op.name].values()),
            channels=len(conv.weights),
            panel=kernel.method.tile[1] if kernel.method.tile else len(conv.weights),
            unpacking=unpacking[op.name] or None,
            has_nibbles=not conv.is_depthwise,
        )
    return found
