"""Importing users' own passes, operators and cores."""

import importlib
import importlib.util
import sys
from pathlib import Path

from qonnx_tools.data.paths import native_path
from qonnx_tools.errors import QonnxError


def import_plugin(plugin: str, folder: Path, place: str) -> None:
    """A file becomes the module of its own name, so that `module:Class` finds its passes."""
    try:
        if plugin.lower().endswith(".py"):
            _import_file((folder / native_path(plugin)).resolve())
        else:
            importlib.import_module(plugin)
    except Exception as error:  # The user's code may raise anything.
        raise QonnxError(f'{place}cannot import the plugin "{plugin}": {type(error).__name__}: {error}') from error


def _import_file(path: Path) -> None:
    if known := sys.modules.get(path.stem):
        if getattr(known, "__file__", None) == str(path):
            return
        raise ImportError(f'another module is called "{path.stem}". Rename the file.')
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise
