"""Armv6-M: Cortex-M0 and M0+, whose code also runs on Cortex-M3 and M23."""
