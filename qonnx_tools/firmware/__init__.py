"""What firmware projects want round the C file: build files, an example, a self-test and test data."""

from qonnx_tools.firmware.package import is_common, package

__all__ = ["is_common", "package"]
