"""Kernels for cores without SIMD, written once over `Scalar`. A core gives that its instructions."""
