"""Drivers: the C loops round microkernels, written once for all instruction sets."""
