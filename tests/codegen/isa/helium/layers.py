"""Running the Helium kernels alone. Those that these cores share with Armv7E-M are tested there."""

from tests.codegen import ops as any_target

TARGET = "cortex-m55"


def check(ops, machine=None):
    """Every op has a kernel, and all kernels are right. Returns their methods."""
    return {kernel.method for kernel in any_target.check(TARGET, ops, machine)}


def variants(methods):
    return {method.variant for method in methods}


def cycled(options, number):
    return options[number % len(options)]
