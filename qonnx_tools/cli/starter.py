"""The `passes.yaml` that `init` writes."""

import json
import os
import re
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from qonnx_tools.codegen.emit.unit import render
from qonnx_tools.config import make_job
from qonnx_tools.config.schema import target_names
from qonnx_tools.data.inputs import model_inputs, show_shape
from qonnx_tools.data.paths import name_text
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph.state import recorded_state
from qonnx_tools.passes.registry import recipes


class _Input(NamedTuple):
    """An input of the model, as the file shows it."""

    name: str
    dtype: str
    shape: str


def write_starter(
    path: Path, model: Path, *, target: str | None, calibration: Path | None, evaluation: Path | None
) -> None:
    if path.exists():
        raise QonnxError(f"{path}: exists already. Choose another file with --to.")
    config = make_job({"model": model, "target": target}).config
    proto = load_model(model)
    inputs = [each for each in model_inputs(proto, {}, set(recorded_state(proto))) if each.needs_data]
    text = render(
        (resources.files(__package__) / "passes.yaml.j2").read_text("utf-8"),
        model=_yaml_path(model, path.parent),
        calibration=_yaml_path(calibration, path.parent) if calibration else None,
        evaluation=_yaml_path(evaluation, path.parent) if evaluation else None,
        target=config.target,
        name=_yaml_scalar(config.prefix),
        is_quantized=any(node.op_type == "DequantizeLinear" for node in proto.graph.node),
        inputs=[
            _Input(_yaml_scalar(each.name), str(each.declared_dtype), show_shape(each.sizes or ())) for each in inputs
        ],
        has_dynamic_sizes=any(each.sizes is None or None in each.sizes[1:] for each in inputs),
        targets=target_names(),
        recipes=recipes(),
        passes=config.passes,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n", "utf-8")


def _yaml_path(path: Path, folder: Path) -> str:
    """Relative to the folder, unless it is on another drive."""
    folder = folder.resolve()
    path = path.parent.resolve() / path.name  # A file that is a link keeps its own name.
    if path.anchor == folder.anchor:
        path = Path(os.path.relpath(path, folder))
    return _yaml_scalar(name_text(path.as_posix()))


def _yaml_scalar(text: str) -> str:
    """In quotes, unless YAML is sure to read it back as the same text."""
    looks_like_path = re.fullmatch(r"(\.\./)*[^\W\d][\w./-]*", text)
    if looks_like_path and text.lower() not in ("null", "true", "false"):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())
