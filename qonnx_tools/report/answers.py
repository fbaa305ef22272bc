"""Whether the labels or targets of the evaluation data are about an output of the model."""

from collections.abc import Sequence

from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Value
from qonnx_tools.report.classes import class_output, require_suitable_labels
from qonnx_tools.report.regression import target_output


def check_answers(outputs: Sequence[Value], samples: Samples, calibration: Samples | None) -> list[str]:
    """Raises where the figures would be wrong or a label is, and returns a warning where there will be no figures."""
    require_suitable_labels(outputs, samples)
    if calibration and _may_count_from_one(samples) and _may_count_from_one(calibration):
        require_suitable_labels(outputs, calibration)  # Only data that has the last class shows that they do.
    targets = samples.targets
    if targets is None or target_output(outputs, samples):
        return []
    if targets.shape[1] == 1 and class_output(outputs, samples):
        index = int((targets[:, 0] != targets[:, 0].round()).argmax())
        raise QonnxError(
            f"{samples.source}: the model is a classifier, but sample {index} has the label {targets[index, 0]:g}."
            " Give indices from 0, names or one-hot rows, or set `labels: false`."
        )
    return [
        f"{samples.source}: a sample has {targets.shape[1]} target(s), but no single output has as many values, so"
        " there are no errors against them."
    ]


def _may_count_from_one(samples: Samples) -> bool:
    return samples.labels is not None and not samples.class_names and bool(samples.labels.min() > 0)
