"""Loading .keras and .h5 files with the Keras that wrote them, and without running code from them."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.frameworks import explained, require

_LIVE_MODEL = "If you trust the file, load it in Python and pass the model to qonnx_tools.quantize."
_SIDE_EFFECTS = re.compile(
    r"(^|\.)(io|raw_ops|data|saved_model|summary|train|print|load_\w+|\w+_file|py_func\w*|numpy_function)(\.|$)"
    r"|File|PyFunc|Print|Save|Restore"
)


class _Saved(NamedTuple):
    keras_version: str
    config: Any


def load_keras(path: Path) -> Any:
    place = str(path)
    require(place, "keras", "tensorflow", "tf2onnx", "h5py")
    with explained(place, "not a Keras model, or a truncated one", "Save it again with model.save()."):
        saved = _read_archive(path) if path.suffix.lower() == ".keras" else _read_hdf5(path)
    legacy = not saved.keras_version.startswith("3")
    if layers := sorted(set(_layers_with_code(saved.config, legacy))):
        listed = ", ".join(f'"{name}"' for name in layers)
        raise QonnxError(f"{place}: loading would run code from the file, in the layer {listed}. {_LIVE_MODEL}")
    require(place, "keras", "tf_keras" if legacy else "keras")
    with explained(place, "Keras cannot load it", f"Custom layers need their code. {_LIVE_MODEL}"):
        if legacy:
            import tf_keras as keras
        else:
            os.environ.setdefault("KERAS_BACKEND", "tensorflow")
            import keras
        return keras.models.load_model(place, compile=False, safe_mode=True)


def _read_archive(path: Path) -> _Saved:
    with zipfile.ZipFile(path) as archive:
        metadata = json.loads(archive.read("metadata.json"))
        return _Saved(metadata["keras_version"], json.loads(archive.read("config.json")))


def _read_hdf5(path: Path) -> _Saved:
    import h5py
    import numpy as np

    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise QonnxError(f"{path}: holds weights but no model. Save it with model.save(), not save_weights().")
        version = str(np.array(file.attrs.get("keras_version", "2"), str))  # It may be stored as bytes.
        return _Saved(version, json.loads(file.attrs["model_config"]))


def _layers_with_code(config: Any, legacy: bool, layer: str = "") -> Iterator[str]:
    """Keras 2 has no safe mode for .h5 files, and Keras 3's does not name the layer."""
    if isinstance(config, dict):
        kind = config.get("class_name")
        layer = config.get("name", layer)
        own: dict[str, Any] = config["config"] if isinstance(config.get("config"), dict) else {}
        operation = own.get("function") if kind == "TFOpLambda" else own.get("node_def", {}).get("op")
        has_lambda_field = any(value == "lambda" for key, value in own.items() if key.endswith("_type"))
        holds_python = kind == "__lambda__" or has_lambda_field or (legacy and kind == "Lambda")
        if holds_python or _SIDE_EFFECTS.search(str(operation)):
            yield str(own.get("name", layer))
        config = list(config.values())
    if isinstance(config, list):
        for child in config:
            yield from _layers_with_code(child, legacy, layer)
