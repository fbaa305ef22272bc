"""Running the Helium kernels alone. Those that these cores share with Armv7E-M are tested there."""

from unittest.mock import patch

from qonnx_tools.codegen.kernel import kernels_for
from tests.programs import check_kernels


def own_kernels(op, family="helium"):
    return [kernel for kernel in kernels_for(op, family) if kernel.method.endswith("Helium assembly")]


def check(ops, machine=None):
    """Every op has a kernel, and all kernels are right. Returns their methods."""
    for op in ops:
        assert own_kernels(op), op
    with patch("tests.programs.kernels_for", own_kernels):
        return " ".join(kernel.method for kernel in check_kernels(ops, "cortex-m55", machine))


def cycled(options, number):
    return options[number % len(options)]
