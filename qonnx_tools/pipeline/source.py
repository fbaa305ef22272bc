"""The user's model as ONNX, whatever form it comes in."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.config import Settings
from qonnx_tools.data import Data, open_samples
from qonnx_tools.data.python_objects import items_of
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import ModelSource, load_model
from qonnx_tools.frontends.usage import Excerpt, Usage
from qonnx_tools.graph.reader import constants_in
from qonnx_tools.graph.state import recorded_state
from qonnx_tools.pipeline.constants import with_constants

_EXCERPT_SAMPLES = 8


def load_source(
    source: ModelSource,
    settings: Settings,
    calibration: Data | None,
    folder: Path = Path(),
    example_inputs: Any = None,
) -> tuple[onnx.ModelProto, Data | None]:
    """The model, and the calibration data to use from here on: the check of an export reads the start of it."""
    preview = _Preview(calibration, settings, folder)
    scalars = {name: () for name, value in settings.constants.items() if isinstance(value, int | float)}
    usage = Usage(preview.read, scalars | settings.inputs, settings.outputs, settings.compare_rewrites)
    return load_model(source, example_inputs, usage), preview.data


class _Preview:
    """Reads the start of the data, and leaves it whole."""

    def __init__(self, data: Any, settings: Settings, folder: Path) -> None:
        self.data = data
        self._settings = settings
        self._folder = folder

    def read(self, proto: onnx.ModelProto) -> Excerpt:
        """Faults of the config and of the data are reported later, when all of both is read."""
        settings = self._settings
        state = recorded_state(proto) | settings.state
        start = self._start()
        excerpt = Excerpt()
        with suppress(QonnxError):
            names = {value.name for value in proto.graph.input}
            fixed = {name: value for name, value in settings.constants.items() if name in names}
            proto = with_constants(proto, fixed, settings.inputs, state, self._folder)
            excerpt = Excerpt(constants=constants_in(proto.graph, fixed))
            if start is None:
                return excerpt
            limit = min(getattr(start, "limit", None) or _EXCERPT_SAMPLES, _EXCERPT_SAMPLES)
            samples = open_samples(
                start,
                proto,
                base=self._folder,
                inputs={name: shape for name, shape in settings.inputs.items() if name in names - fixed.keys()},
                state=state,
                state_outputs=state.values(),
                options={"limit": limit},
            )
            # With `start:`, arrays may fit the model's inputs and yet be meant for its inner tensors.
            is_for_inputs = not settings.start or samples.is_recorded
            feeds = list(islice(samples, limit)) if is_for_inputs else []
            return Excerpt(feeds, samples.sample_rate, excerpt.constants)
        return excerpt

    def _start(self) -> Any:
        """The data itself, if it can be read twice."""
        data = self.data
        is_function = callable(data) and not isinstance(data, Iterable)
        if not (is_function or hasattr(data, "get_next") or isinstance(data, Iterator)):
            return data
        items = items_of(data, "the calibration data")
        # A generator may fill one array again and again.
        start = [copy.deepcopy(item) for item in islice(items, _EXCERPT_SAMPLES)]
        self.data = chain(start, items)
        return iter(start)
