"""Microkernels for cores without SIMD, written once in the operations of `assembler.Scalar`.

`isa/armv6m` and `isa/rv32` give those operations their instructions. Registers differ between the two, so the register
maps here name roles. The listings use those names, and Armv6-M's instructions unless they say otherwise.
"""
