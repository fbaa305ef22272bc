"""Kernels for the integer vector instructions of Armv8.1-M: Cortex-M55 and M85."""
