"""Choosing the front end for a model."""

import sys
from os import PathLike
from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.classical import without_classical_operators
from qonnx_tools.frontends.frameworks import quiet
from qonnx_tools.frontends.keras_files import load_keras
from qonnx_tools.frontends.keras_models import export_keras
from qonnx_tools.frontends.repairs import repaired
from qonnx_tools.frontends.rewriter import CannotRepairError
from qonnx_tools.frontends.tensorflow_models import export_concrete_function, export_tensorflow_file
from qonnx_tools.frontends.tflite import convert_tflite
from qonnx_tools.frontends.torch_files import load_pt2
from qonnx_tools.frontends.torch_models import export_module, export_program
from qonnx_tools.frontends.torch_notes import with_notes_heeded
from qonnx_tools.frontends.usage import UNKNOWN_USAGE, Usage
from qonnx_tools.graph import load_onnx
from qonnx_tools.graph.readable import check_readable

ModelSource = onnx.ModelProto | str | PathLike[str] | Any
"""A model, or the path of one. The frameworks are optional, so their classes cannot be named here."""

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_PYTORCH_ADVICE = 'torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")'
_SKLEARN_ADVICE = (
    'onnx.save(skl2onnx.to_onnx(model, X[:1].astype("float32")), "model.onnx"), or for XGBoost and LightGBM with'
    " onnxmltools. See docs/scikit-learn.md."
)
_OTHER_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".safetensors"), _PYTORCH_ADVICE),
    **dict.fromkeys((".pkl", ".pickle", ".joblib", ".sav", ".skops", ".ubj"), _SKLEARN_ADVICE),
    ".pdmodel": "paddle2onnx",
}
_ESTIMATORS = (("sklearn.base", "BaseEstimator"), ("xgboost", "Booster"), ("lightgbm", "Booster"))


def load_model(source: ModelSource, example_inputs: Any = None, usage: Usage = UNKNOWN_USAGE) -> onnx.ModelProto:
    """The model as ONNX. An export is run beside its source, and refused if it computes something else.

    A `torch.nn.Module` needs `example_inputs`: a tensor or array, or a tuple or dict of them.
    """
    if isinstance(source, onnx.ModelProto):
        return _as_standard(source, usage)
    if isinstance(source, str | PathLike):
        return _load_file(Path(source), usage)
    with quiet():
        # Keras comes first: on the torch backend, its models are torch modules too.
        if _is_a(source, "keras", "Model") or _is_a(source, "tf_keras", "Model"):
            return export_keras(source, f'the Keras model "{source.name}"', usage)
        if _is_a(source, "torch.nn", "Module"):
            return export_module(source, example_inputs, f"the PyTorch module {type(source).__name__}", usage)
        if _is_a(source, "torch.export", "ExportedProgram"):
            return export_program(source, "the PyTorch program", usage)
        if _is_a(source, "tensorflow.python.types.core", "ConcreteFunction"):
            return export_concrete_function(source, "the TensorFlow function", usage)
    if any(_is_a(source, *kind) for kind in _ESTIMATORS):
        raise QonnxError(f"a {type(source).__name__} is not read as it is. Convert the model with: {_SKLEARN_ADVICE}")
    raise QonnxError(f"a {type(source).__name__} is not a model. Give a path, or an ONNX, Keras or PyTorch model.")


def _as_standard(proto: onnx.ModelProto, usage: Usage) -> onnx.ModelProto:
    return without_classical_operators(_repaired_if_possible(with_notes_heeded(proto)), usage)


def _repaired_if_possible(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Nodes that stay invalid are refused later, unless the config starts or ends the model without them."""
    try:
        return repaired(proto)
    except CannotRepairError:
        return proto


def _is_a(source: Any, module: str, name: str) -> bool:
    """A framework that was never imported has made no objects, so none is imported to ask."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def _load_file(path: Path, usage: Usage) -> onnx.ModelProto:
    suffix = path.suffix.lower()
    if advice := _OTHER_FORMATS.get(suffix):
        raise QonnxError(f"{path}: {suffix} files are not read. Convert the model with: {advice}")
    if suffix == ".pb" or path.is_dir():
        with quiet():
            return export_tensorflow_file(path, usage)
    if suffix not in (*_KERAS_SUFFIXES, ".tflite", ".pt2"):
        return _as_standard(load_onnx(path), usage)
    check_readable(path)
    with quiet():
        if suffix == ".tflite":
            return convert_tflite(path, usage)
        if suffix == ".pt2":
            return export_program(load_pt2(path), str(path), usage)
        return export_keras(load_keras(path), str(path), usage)
