"""How many calls the noise can be traced on. That takes about a hundred runs of the model over each."""

from itertools import islice

import numpy as np

from qonnx_tools.calibrate.batches import loop_steps
from qonnx_tools.calibrate.dataset import complete_feeds
from qonnx_tools.calibrate.network import Network, total_size
from qonnx_tools.graph import has_shape
from qonnx_tools.graph.state import starts_recording
from qonnx_tools.ops import Role
from qonnx_tools.quality.probe import Call, Probe, Use

_USUAL_RUNS = 100
_MIN_SAMPLES = 4
_STRETCHES = 4
_MIN_STRETCH = 3
# Work is counted in values that onnxruntime rounds, which take about a nanosecond each on a desktop processor.
_WORK_OF_A_LAYER = 4000
_MACS_FOR_A_VALUE = 60


def work_of_tracing(network: Network) -> float:
    """For one call."""
    steps = max((loop_steps(layer.head) for layer in network.layers), default=1)
    work = 0.0
    for layer in network.all_layers:
        made = total_size(value for value in layer.outputs if has_shape(value))
        own = float(_WORK_OF_A_LAYER + made)
        if layer.role is Role.LINEAR:
            rows = layer.weights.rows
            own += rows.size + made * rows.shape[1] / _MACS_FOR_A_VALUE
        work += own * steps if network.in_loop(layer.outputs[0].name) else own
    return work * min(2 * len(network.tensors), _USUAL_RUNS)


def affordable_calls(network: Network, probe: Probe, work: float) -> list[Call]:
    """As many as tracing can take in so much work, or the least that says anything."""
    count = int(work / max(work_of_tracing(network), 1))
    if probe.state:
        return _stretches(network, probe, length=max(count // _STRETCHES, _MIN_STRETCH))
    count = max(count, _MIN_SAMPLES)
    usual = islice((call for call in probe if call.use is Use.USUAL), count)
    rare = islice((call for call in probe if call.use is Use.RARE), min(count, len(probe.rare)))
    return [*usual, *rare]


def _stretches(network: Network, probe: Probe, length: int) -> list[Call]:
    """Runs of frames from all over the data, each of which starts from the state that the float model has there.

    Every frame is scored, as the fit matters little to where the noise comes from.
    """
    total = len(probe.samples)
    starts = [0]
    if _STRETCHES * length < total:
        starts = np.linspace(0, total - length, _STRETCHES + 1).astype(int)[1:].tolist()
    else:
        length = total
    calls = []
    for index, feed in enumerate(complete_feeds(network.model, probe.samples)):
        if index in starts:
            calls.append(Call(feed, resets=False, use=Use.USUAL))
        elif any(start < index < start + length for start in starts):
            inputs = {name: array for name, array in feed.items() if name not in probe.state}
            calls.append(Call(inputs, starts_recording(probe.samples.recordings, index), Use.USUAL))
    return calls
