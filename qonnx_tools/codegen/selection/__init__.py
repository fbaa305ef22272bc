"""Choosing the kernels, the fusions and the memory plan of a build."""
