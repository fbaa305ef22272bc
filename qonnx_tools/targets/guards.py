"""Which builds can run an instruction set's kernels, as the preprocessor sees them, and why another cannot."""

from typing import NamedTuple

_IS_LITTLE_ENDIAN = "!defined(__ARM_BIG_ENDIAN)"
_ALLOWS_UNALIGNED = "defined(__ARM_FEATURE_UNALIGNED) && !defined(CONFIG_TRAP_UNALIGNED_ACCESS)"  # Zephyr's option.

THUMB = f"defined(__thumb__) && {_IS_LITTLE_ENDIAN}"
DSP = f"defined(__thumb2__) && defined(__ARM_FEATURE_DSP) && {_ALLOWS_UNALIGNED} && {_IS_LITTLE_ENDIAN}"
HELIUM = f"defined(__ARM_FEATURE_MVE) && {DSP}"
RV32IM = "defined(__riscv) && __riscv_xlen == 32 && defined(__riscv_mul) && !defined(__riscv_32e)"


class Mismatch(NamedTuple):
    """A kind of build for which a core's guard fails."""

    condition: str
    cause: str
    """It goes on from "net.c is for cortex-m4, but"."""
    target: str
    """The fastest that such a build can run."""


_FOR_ANY_CORE = (
    Mismatch("!defined(__GNUC__) || defined(__CC_ARM)", "only gcc and clang take its assembly", "portable"),
    Mismatch("defined(__ARM_BIG_ENDIAN)", "the build is big-endian", "portable"),
)
_FOR_DSP = (
    Mismatch("defined(__thumb__) && !defined(__thumb2__)", "-mcpu names a core without Thumb-2", "cortex-m0plus"),
    Mismatch(
        "defined(__thumb2__) && !defined(__ARM_FEATURE_DSP)",
        "-mcpu or -march names a core without the DSP extension, such as a Cortex-M3 or cortex-m33+nodsp",
        "cortex-m3",
    ),
    Mismatch(
        f"defined(__thumb2__) && !({_ALLOWS_UNALIGNED})",
        "it reads unaligned words, which the build forbids by -mno-unaligned-access or CONFIG_TRAP_UNALIGNED_ACCESS."
        " Older versions of clang forbid it by default: add -munaligned-access",
        "cortex-m3",
    ),
)
_FOR_HELIUM = (
    Mismatch(
        "defined(__thumb2__) && __ARM_ARCH >= 8 && defined(__SOFTFP__)",
        "-mfloat-abi=soft, the default, turns Helium off. If the core has Helium, add -mfloat-abi=hard or softfp",
        "cortex-m33",
    ),
    Mismatch("defined(__thumb2__) && __ARM_ARCH >= 8", "-mcpu, -march or -mfpu leaves out Helium", "cortex-m33"),
    Mismatch("defined(__thumb2__)", "-mcpu names a core without Helium", "cortex-m4"),
)
_ARM_BUILD_OF_RV32 = (
    Mismatch(HELIUM, "the build is for Arm", "cortex-m55"),
    Mismatch(DSP, "the build is for Arm", "cortex-m4"),
    Mismatch(THUMB, "the build is for Arm", "cortex-m0plus"),
)
_RV32_BUILD_OF_ARM = (Mismatch(RV32IM, "the build is for RISC-V", "rv32"),)

MISMATCHES = {
    THUMB: (*_FOR_ANY_CORE, *_RV32_BUILD_OF_ARM),
    DSP: (*_FOR_ANY_CORE, *_FOR_DSP, *_RV32_BUILD_OF_ARM),
    HELIUM: (*_FOR_ANY_CORE, *_FOR_DSP, *_FOR_HELIUM, *_RV32_BUILD_OF_ARM),
    RV32IM: (
        *_FOR_ANY_CORE,
        Mismatch("defined(__riscv)", "-march is not RV32I with the M extension", "portable"),
        *_ARM_BUILD_OF_RV32,
    ),
}
"""By guard. Of those that hold, the first is the cause."""
