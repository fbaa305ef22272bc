"""CMake builds the tuned kernels, however a project tells the compiler its processor."""

import shutil

import pytest

from qonnx_tools.codegen import generate
from tests.firmware.cmake_projects import ARM_GCC, BARE_LINK, M4, Project, attempt, main_for, must
from tests.projects import compiled

pytestmark = pytest.mark.cross

FIRMWARE = """
add_executable(firmware main.c)
add_subdirectory("${MODELS}" models)
target_link_libraries(firmware PRIVATE net::model)
"""
BOARD = f"{FIRMWARE}\ntarget_link_options(firmware PRIVATE {M4} {BARE_LINK})\n"
TUNED = "net: kernels for cortex-m4"

WAYS = {
    "CMAKE_C_FLAGS, as STM32CubeMX and the Pico SDK set them": (
        f'set(CMAKE_C_FLAGS "{M4} --specs=nano.specs")',
        BOARD,
    ),
    "CMAKE_C_FLAGS, after the folder": ("", f'{BOARD}set(CMAKE_C_FLAGS "{M4}")'),
    "add_compile_options": ("set(CMAKE_SYSTEM_NAME Generic)", f"add_compile_options({M4})\n{BOARD}"),
    "the firmware's options": (
        "",
        f"{BOARD}target_compile_options(firmware PRIVATE $<$<COMPILE_LANGUAGE:C>:-mcpu=cortex-m4> -mthumb"
        ' "SHELL:-mfloat-abi=hard -mfpu=fpv4-sp-d16" -Os -ffast-math)',
    ),
    "an interface target, with a library between": (
        "",
        f"""
        add_subdirectory("${{MODELS}}" models)
        add_library(cpu INTERFACE)
        target_compile_options(cpu INTERFACE {M4})
        target_link_options(cpu INTERFACE {M4} {BARE_LINK})
        add_library(app STATIC main.c)
        target_link_libraries(app PRIVATE net::model PUBLIC cpu)
        file(WRITE empty.c "")
        add_executable(firmware empty.c)
        target_link_libraries(firmware app)
        """,
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_build_for_the_target_gets_the_tuned_kernels(tmp_path, models, way):
    before, body = WAYS[way]
    project = Project.write(tmp_path, models, body, before=ARM_GCC + before)
    assert TUNED in project.configure()
    project.build()
    assert project.is_tuned()
    assert project.optimization_of("net.c") == "-O2"
    assert "-ffast-math" not in project.options_of("net.c")


def test_a_pcs_clang_builds_the_tuned_kernels_if_the_firmware_says_so(tmp_path, models):
    body = FIRMWARE.replace("add_executable(firmware", "add_library(firmware STATIC")
    body += f"target_compile_options(firmware PRIVATE -target arm-none-eabi {M4} -ffreestanding)"
    project = Project.write(tmp_path, models, body, before="set(CMAKE_C_COMPILER clang-19)")
    must(tmp_path, "clang-19", "--version")
    assert TUNED in project.configure()
    project.build()
    assert project.is_tuned("libfirmware.a")
    assert project.is_tuned("models/libnet_model.a")


def test_each_firmware_is_served_for_its_own_core_and_one_without_the_instructions_stops(tmp_path, models):
    body = f"""
        {BOARD}
        target_compile_options(firmware PRIVATE {M4})
        add_executable(second main.c)
        target_link_libraries(second PRIVATE net::model -mcpu=${{CPU}} -mthumb {BARE_LINK})
        target_compile_options(second PRIVATE -mcpu=${{CPU}} -mthumb)
    """
    project = Project.write(tmp_path, models, body, before=ARM_GCC)
    project.configure("-DCPU=cortex-m7")
    project.build()  # The two pass floats in other registers, so one library would not link with both.
    assert project.is_tuned("firmware")
    assert project.is_tuned("second")

    project.configure("-DCPU=cortex-m0plus")
    assert "#error" in project.build_error()

    assert "net: portable C, as NET_PORTABLE is set" in project.configure("-DNET_PORTABLE=ON")
    project.build()
    assert not project.is_tuned("second")


def test_a_pc_gets_portable_c_for_every_model_also_from_cpp_alone(tmp_path, models):
    body = FIRMWARE.replace("main.c", "main.cpp").replace("net::model", "net::model wake::model")
    project = Project.write(tmp_path, models, body, languages="CXX")
    (tmp_path / "main.cpp").write_text(main_for("net", "wake"), "ascii")
    printed = project.configure()
    assert "net: portable C, as the compiler builds for a PC" in printed
    assert "Warning" not in printed
    project.build()
    project.run()


def test_a_cross_build_for_linux_is_warned_of_the_portable_c(tmp_path, models):
    project = Project.write(tmp_path, models, FIRMWARE, before="set(CMAKE_SYSTEM_NAME Linux)")
    assert "and not for cortex-m4. Set NET_PORTABLE if you mean that." in project.configure()
    assert "NET_PORTABLE is set" in project.configure("-DNET_PORTABLE=ON")


def test_the_default_that_an_earlier_version_cached_is_dropped(tmp_path, models):
    before = f'{ARM_GCC}set(CMAKE_C_FLAGS "{M4}")'
    earlier = 'set(NET_PORTABLE ON CACHE BOOL "Build plain C99 in place of the kernels for cortex-m4")'
    Project.write(tmp_path, models, earlier, before=before).configure()
    project = Project.write(tmp_path, models, BOARD, before=before)
    assert TUNED in project.configure()
    assert "-DNET_PORTABLE" not in project.options_of("main.c")


def test_a_model_without_portable_c_says_so_on_a_pc(tmp_path, models):
    folder = shutil.copytree(models, tmp_path / "models")
    generated = generate("net", compiled(target="cortex-m4").build)
    (folder / "net.h").write_text(generated.header, "ascii")
    (folder / "net.c").write_text(generated.source, "ascii")
    project = Project.write(tmp_path, folder, FIRMWARE)
    cause = "net.c has only the kernels for cortex-m4. Convert it without `portable_twin: false`."
    assert f"The compiler builds for a PC, but {cause}" in project.configure()
    assert "#error" in project.build_error()
    succeeded, printed = attempt(tmp_path, "cmake", "-DNET_PORTABLE=ON", "out")
    assert not succeeded
    assert f"NET_PORTABLE is set, but {cause}" in printed
