"""What the Arduino library specification asks of a library's names and its list of architectures."""

from qonnx_tools.targets import Core

_MAX_NAME_LENGTH = 63
"""Of a library, its folder and a sketch."""
_SKETCH_SUFFIX = "_example"

_WITH_DSP = (
    *("apollo3", "mbed", "mbed_edge", "mbed_giga", "mbed_nano", "mbed_nicla", "mbed_opta", "mbed_portenta", "nRF5"),
    *("nrf52", "renesas_portenta", "renesas_uno", "rp2040", "samd", "silabs", "stm32", "zephyr"),
)
_ARCHITECTURES = {
    "armv6m": (*_WITH_DSP, "mbed_rp2040", "sam"),
    "armv7em": _WITH_DSP,
    "helium": ("stm32", "zephyr"),
    "rv32": ("esp32", "rp2040"),
}
"""By instruction set, the board packages with a processor that has it."""


def library_name(name: str) -> str:
    if name.lower().startswith("arduino"):  # That is for Arduino's own libraries.
        name = f"net_{name}"
    return name[:_MAX_NAME_LENGTH]


def sketch_name(name: str) -> str:
    return name[: _MAX_NAME_LENGTH - len(_SKETCH_SUFFIX)] + _SKETCH_SUFFIX


def architectures(core: Core) -> list[str]:
    """Only a warning depends on them: it is the C file that refuses a processor."""
    if not core.isas or core.isas[0] not in _ARCHITECTURES:
        return ["*"]
    found = list(_ARCHITECTURES[core.isas[0]])
    if core.cpu == "cortex-m7":
        found.append("avr")  # So the package of the Teensy 4 calls itself.
    return sorted(found)
