import pytest

from qonnx_tools import QonnxError
from qonnx_tools.config import make_settings
from qonnx_tools.config.memory import MemorySettings
from qonnx_tools.targets import CHIPS, CORES
from qonnx_tools.targets.parts import PARTS, target_of
from qonnx_tools.verify import compare
from tests.programs import machine_for
from tests.projects import answer, command, compiled, write_project

NAMES = [chip.name for chip in CHIPS]


def settings_for(target):
    return make_settings({"target": target})[0]


@pytest.mark.parametrize("chip", CHIPS, ids=NAMES)
def test_a_chip_is_its_core_with_a_memory_that_the_config_could_state(chip):
    core = settings_for(chip.name).core
    assert (core.isas, core.toolchain) == (CORES[chip.core].isas, CORES[chip.core].toolchain)
    assert core.memory.wait_states
    assert MemorySettings().applied_to(core.memory) == chip.memory


def test_every_part_and_board_leads_to_its_own_target():
    assert set(NAMES) <= set(PARTS) <= set(CORES)
    for target, parts in PARTS.items():
        assert {target_of(name) for name in (*parts.families, *parts.boards)} == {target}


@pytest.mark.parametrize(
    ("written", "target"),
    [("ESP32-S3", "esp32s3"), ("i.MX RT1060", "imxrt1060"), ("nRF52840", "nrf52840"), ("Cortex M0+", "cortex-m0plus")],
)
def test_a_target_may_be_written_as_its_maker_writes_it(written, target):
    assert settings_for(written).target == target


@pytest.mark.parametrize(
    ("written", "target"),
    [
        ("stm32f407", "stm32f4"),
        ("STM32L4R5ZI", "stm32l4"),
        ("STM32L073", "cortex-m0plus"),
        ("nucleo_f411re", "stm32f4"),
        ("ATSAMD21G18A", "samd21"),
        ("MIMXRT1062", "imxrt1060"),
        ("ESP32-WROOM-32E", "esp32"),
        ("ESP32-S3-WROOM-1", "esp32s3"),
        ("esp32h2", "rv32"),
        ("pico2", "rp2350"),
        ("Nano 33 BLE", "nrf52840"),
        ("teensy41", "imxrt1060"),
    ],
)
def test_a_part_or_a_board_gets_the_name_of_its_target(written, target):
    with pytest.raises(QonnxError, match=f'Its target is "{target}"'):
        settings_for(written)


def test_an_unknown_chip_gets_the_nearest_name_and_a_way_out():
    with pytest.raises(QonnxError, match=r'Did you mean "rp2040"\? .* name its core'):
        settings_for("rp2400")


def test_the_wrong_compiler_is_told_the_core_of_a_chip():
    assert "net.c is for cortex-m33, but" in compiled(target="rp2350").source


@pytest.mark.cross
@pytest.mark.parametrize("target", ["stm32g0", "stm32h7", "nrf52840", "rp2350", "esp32c3", "esp32s3"])
def test_each_kind_of_memory_gives_the_same_bytes(target):
    model = compiled(target=target)
    compare(model.program, model.generated, machine_for(target), model.test_inputs(None))


def test_an_xtensa_chip_gets_portable_c_and_no_emulator(tmp_path, capsys):
    machine_for("portable")
    config = write_project(tmp_path, target="esp32", firmware=["cmake", "arduino"])
    result = answer(capsys, "run", config)
    assert result["resources"]["stalls"] > 0
    assert not any(file.startswith("qemu") for file in result["files"])
    assert "QONNX_ROUTINE" not in (tmp_path / "build/net.c").read_text("ascii")
    assert answer(capsys, "verify", config)["verified"] == ["portable C on this machine"]
    status, _, err = command(capsys, "profile", config)
    assert status == 1
    assert "esp32 has no emulator" in err
