"""Kernels for the DSP instructions of the Cortex-M4, M7 and M33."""
