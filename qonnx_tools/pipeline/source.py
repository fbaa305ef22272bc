"""The user's model as ONNX, whatever form it comes in."""

from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.config import Settings
from qonnx_tools.data import Data
from qonnx_tools.frontends import ModelSource, load_model


def load_source(
    source: ModelSource,
    settings: Settings,
    calibration: Data | None,
    folder: Path = Path(),
    example_inputs: Any = None,
) -> tuple[onnx.ModelProto, Data | None]:
    """The model, and the calibration data to use from here on."""
    return load_model(source, example_inputs), calibration
