"""Kernels for Helium (MVE), the vector extension of Armv8.1-M: Cortex-M55 and M85. They use no floating point.

Listings in this folder show instructions in the order that they are written. The list scheduler then interleaves them,
and the q registers of temporary values differ from one routine to the next.
"""
