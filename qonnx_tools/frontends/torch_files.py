"""Loading a .pt2 file. `torch.export.load` alone would unpickle and evaluate whatever the file holds."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qonnx_tools.errors import QonnxError
from qonnx_tools.frontends.frameworks import explained, require

_PLAIN_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.*|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_ARITHMETIC = re.compile(r"(?:[A-Z][A-Za-z]*\(|'[a-z]*[-+.e\d]+'|[a-z]+=(?:True|False|\d+)|[a-z]+\d+|[-+*/\d(), ])*+")


def load_pt2(path: Path) -> Any:
    place = str(path)
    require(place, "torch", "torch", "onnxscript")
    import torch

    with explained(place, "not an exported PyTorch program, or a truncated one", "Write it with torch.export.save()."):
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if not _is_plain_data(archive, name):
                    raise QonnxError(
                        f'{place}: loading "{name}" could run code from the file. Write it with torch.export.save() of '
                        "a current PyTorch or, if you trust it, load it in Python and pass that to "
                        "qonnx_tools.quantize."
                    )
        with path.open("rb") as file:
            program = torch.export.load(file)
    # These checks on the inputs are Python source, which PyTorch would run.
    program._guards_code = []
    return program


def _is_plain_data(archive: zipfile.ZipFile, name: str) -> bool:
    import torch

    member = name.partition("/")[2]
    if re.fullmatch(r"data/sample_inputs/\w+\.pt", member):
        data = archive.read(name)
        try:
            return not data or torch.load(io.BytesIO(data), weights_only=True) is not None
        except pickle.UnpicklingError:
            return False
    if re.fullmatch(r"(models|data/weights|data/constants)/\w+\.json", member):
        return not any(
            (key == "use_pickle" and value) or (key == "expr_str" and not _ARITHMETIC.fullmatch(value))
            for key, value in _fields(json.loads(archive.read(name)))
        )
    return _PLAIN_MEMBER.fullmatch(member) is not None


def _fields(tree: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        yield from tree.items()
        tree = list(tree.values())
    if isinstance(tree, list):
        for child in tree:
            yield from _fields(child)
