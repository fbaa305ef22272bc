"""Checking that layers get the kernel that a test is about."""

from tests.codegen.ops import check


def check_variants(ops, *variants):
    """All Armv7E-M kernels of the ops are right, and each op has each of these variants among them."""
    kernels = check("cortex-m4", ops)
    for variant in variants:
        assert len({kernel.op.name for kernel in kernels if kernel.method.variant == variant}) == len(ops), variant
