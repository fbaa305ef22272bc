"""Running what ships: the C, or the file that onnxruntime gets."""

from collections.abc import Sequence

import numpy as np
import onnx

from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Session
from qonnx_tools.program import Program, Simulator
from qonnx_tools.quality.engines import Engine, OnnxEngine, Rows, scored
from qonnx_tools.quality.meaning import shown_outputs
from qonnx_tools.quality.probe import Call
from qonnx_tools.verify.hosted import HostedModel


def in_c(model: HostedModel | None, program: Program) -> Engine:
    """Where the C was not built, the simulator stands in for it."""
    if model is None:
        return in_simulator(program)

    def run(calls: Sequence[Call]) -> Rows:
        outputs = model.predict(_stacked(calls), resets=np.array([call.resets for call in calls]))
        return {name: rows[scored(calls)] for name, rows in outputs.items()}

    return run


def in_simulator(program: Program) -> Engine:
    """It gives the bytes of the C, and needs no compiler."""
    simulator = Simulator(program)

    def run(calls: Sequence[Call]) -> Rows:
        starts = [index for index, call in enumerate(calls) if index == 0 or call.resets]
        parts = []
        for start, end in zip(starts, [*starts[1:], len(calls)], strict=True):
            if calls[start].resets:
                simulator.reset()
            parts.append(simulator.predict(_stacked(calls[start:end])))
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return {name: values.reshape(len(calls), -1)[scored(calls)] for name, values in joined.items()}

    return run


def in_default_session(model: Model, exported: onnx.ModelProto) -> Engine:
    """As users open the file, with the optimizations that change its results."""
    return OnnxEngine(model, [value.name for value in shown_outputs(model)], Session(exported, as_users=True))


def as_written(model: Model) -> Engine:
    return OnnxEngine(model, [value.name for value in shown_outputs(model)])


def _stacked(calls: Sequence[Call]) -> dict[str, Array]:
    return {name: np.stack([call.feed[name] for call in calls]) for name in calls[0].feed}
