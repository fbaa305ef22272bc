import pytest

from qonnx_tools.codegen.isa.armv6m.assembler import Armv6m
from qonnx_tools.codegen.isa.rv32.assembler import Rv32
from qonnx_tools.targets.instructions import Mem


@pytest.mark.parametrize("assembler", [Armv6m, Rv32])
def test_no_register_is_handed_out_twice(assembler):
    asm = assembler()
    registers = [*asm.arguments, *asm.reserve_general(2), *asm.reserve_accumulators(3), asm.hoist(0x12345678)]
    while not isinstance(location := asm.variable(), Mem):
        registers.append(location)
    # A long loop may overwrite the last high register, so no variable gets it.
    assert sorted(registers) == sorted([*asm.general_registers, *asm.high_registers[:-1]])
    for register in registers:
        with pytest.raises(AssertionError, match="handed out twice"):
            asm.reserve(register)
