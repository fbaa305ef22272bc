"""The `passes.yaml` that `init` writes."""

import json
import os
import re
from importlib import resources
from pathlib import Path

from qonnx_tools.codegen.emit.unit import render
from qonnx_tools.config import make_job
from qonnx_tools.config.schema import target_names
from qonnx_tools.data.inputs import model_inputs, show_shape
from qonnx_tools.data.paths import name_text
from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends import load_model
from qonnx_tools.graph.state import recorded_state
from qonnx_tools.passes.registry import recipes


def write_starter(
    path: Path, model: Path, target: str | None, calibration: Path | None, evaluation: Path | None
) -> None:
    if path.exists():
        raise QonnxError(f"{path}: exists already. Choose another file with --to.")
    config, proto = make_job({"model": model, "target": target}).config, load_model(model)
    inputs = [each for each in model_inputs(proto, {}, set(recorded_state(proto))) if not each.is_state]
    paths = {"model": model, "calibration": calibration, "evaluation": evaluation}
    text = render(
        (resources.files(__package__) / "passes.yaml.j2").read_text("utf-8"),
        paths={key: given and _scalar(_seen_from(path.parent, given)) for key, given in paths.items()},
        config=config,
        name=_scalar(config.prefix),
        is_quantized=any(node.op_type == "DequantizeLinear" for node in proto.graph.node),
        inputs=[(_scalar(each.name), each.dtype, show_shape(each.sizes or ())) for each in inputs],
        has_dynamic_sizes=any(each.sizes is None or None in each.sizes[1:] for each in inputs),
        targets=target_names(),
        recipes=recipes(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n", "utf-8")


def _seen_from(folder: Path, path: Path) -> str:
    folder, path = folder.resolve(), path.parent.resolve() / path.name
    return name_text(Path(os.path.relpath(path, folder) if path.anchor == folder.anchor else path).as_posix())


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"(\.\./)*[^\W\d][\w./-]*", text) and text.lower() not in ("null", "true", "false")
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())
