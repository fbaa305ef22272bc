"""Running each translated operator beside LiteRT's kernel, on the inputs that the kernel had."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.comparison import probes, run_export
from qonnx_tools.frontends.tflite import interpreter
from qonnx_tools.frontends.tflite.flatbuffer import File, Operator, Tensor
from qonnx_tools.frontends.tflite.graph import is_constant
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, TRANSLATIONS
from qonnx_tools.frontends.tflite.model import OnnxModel

_FLOAT_TOLERANCE = 2e-3
_QUANTIZED_TOLERANCE = 0.2
"""Of a result's RMS. Integer kernels approximate their functions, and a recurrent layer amplifies that."""
_STEPS = 2
_ROUNDING = 1e-6
"""What a quantized result and a float one may be off by besides, however small they are."""
_PARTLY_UNDEFINED = ("CAST", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess")
"""Their kernels do as they like with what does not fit a type, with equal scores, and with rows that are not used."""


def confirm_translation(file: File, path: Path) -> None:
    """For the files that LiteRT runs. It refuses some that TensorFlow Lite Micro takes."""
    calls = _tensors_in_litert(file, path)
    if not calls:
        return
    model = OnnxModel(file, str(path))
    compared: list[tuple[Operator, Tensor]] = []
    # An Mfcc is translated together with the spectrogram before it.
    joined = {operator.inputs[0] for operator in file.main.operators if operator.kind == "Mfcc"}
    for operator in file.main.operators:
        model.scope.translate([operator])
        for tensor in (each for each in operator.outputs if each not in joined):
            if all(tensor in call for call in calls) and not is_constant(model.scope.held(tensor).operand):
                if _has_oracle(operator):
                    model.show(tensor)
                    compared.append((operator, tensor))
                model.feed(tensor, is_any_shape=True)
    if not compared:
        return
    steps = [[call[tensor] for tensor in model.fed.values()] for call in calls]
    results = run_export(model.finish(), steps, str(path))
    # With quantized weights alone, the kernels quantize their float inputs as they go.
    has_codes = any(tensor.quantization for subgraph in file.subgraphs for tensor in subgraph.tensors)
    tolerance = _QUANTIZED_TOLERANCE if has_codes else _FLOAT_TOLERANCE
    for index, (operator, tensor) in enumerate(compared):
        pairs = [(call[tensor], result[index]) for call, result in zip(calls, results, strict=True)]
        if difference := _difference(tensor, pairs, tolerance):
            raise QonnxError(
                f'{path}: "{operator.name}" ({operator.kind}): LiteRT computes something else than the file describes:'
                f" the result {difference}. {FROM_SOURCE}. Or set `compare_rewrites: false` to follow the file."
            )


def _has_oracle(operator: Operator) -> bool:
    if operator.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        # With small steps in the cell, LiteRT's integer kernel is far from TensorFlow Lite Micro's.
        return operator.outputs[0].quantization is None
    return operator.kind in TRANSLATIONS and operator.kind not in _PARTLY_UNDEFINED


def _tensors_in_litert(file: File, path: Path) -> list[dict[Tensor, Array]]:
    """For consecutive calls on seeded inputs, as far as they succeed."""
    main = file.main
    computed = {tensor for operator in main.operators for tensor in operator.outputs if tensor.dtype.kind in "fiub"}
    wanted = [index for index, tensor in enumerate(main.tensors) if tensor in computed]
    steps = probes([tensor.shape for tensor in main.inputs], [tensor.dtype for tensor in main.inputs])
    calls = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.save(folder / "wanted.npy", wanted)
        for call, step in enumerate(steps):
            np.savez(folder / f"inputs_{call}.npz", *step)
        subprocess.run([sys.executable, "-P", interpreter.__file__, path, folder], capture_output=True, check=False)
        for step, found in zip(steps, sorted(folder.glob("tensors_*.npz")), strict=False):
            with np.load(found) as arrays:
                tensors = {main.tensors[int(index)]: array for index, array in arrays.items()}
            calls.append(dict(zip(main.inputs, step, strict=True)) | tensors)
    return calls


def _difference(tensor: Tensor, pairs: list[tuple[Array, Array]], tolerance: float) -> str | None:
    """Each pair is what LiteRT gave in one call, and what the translation did."""
    for wanted, got in pairs:
        if wanted.shape != got.shape:
            return f"has the shape {list(wanted.shape)}, not {list(got.shape)}"
    wanted, got = (np.concatenate(side, axis=None).astype(np.float64) for side in zip(*pairs, strict=True))
    is_defined = np.isfinite(wanted) & np.isfinite(got)
    error = _rms((got - wanted)[is_defined])
    size = _rms(wanted[is_defined] - (tensor.quantization.zero_point if tensor.quantization else 0))
    if error <= tolerance * size + (_STEPS if tensor.quantization else _ROUNDING):
        return None
    return f"is off by {error:.3g} in the RMS, where values are about {size:.3g}"


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2))) if values.size else 0.0
