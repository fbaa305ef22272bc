"""Kernel selection and C emission: one folder per instruction set, with portable C as the fallback."""

from qonnx_tools.codegen.build import Build
from qonnx_tools.codegen.emit.files import Generated, generate
from qonnx_tools.codegen.selection.options import Options
from qonnx_tools.codegen.selection.search import build

__all__ = ["Build", "Generated", "Options", "build", "generate"]
