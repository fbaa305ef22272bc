"""The folder as a Zephyr module and an ESP-IDF component, against imitations of those SDKs in `sdks`."""

import re
from pathlib import Path

import pytest

from qonnx_tools.config.yaml_files import parse_yaml
from tests.firmware.cmake_projects import ARM_GCC, BARE_LINK, M4, Project, add_model
from tests.programs import machine_for

pytestmark = pytest.mark.cross

SDKS = (Path(__file__).parent / "sdks").as_posix()
ZEPHYR = f'include("{SDKS}/zephyr.cmake")\ntarget_sources(app PRIVATE main.c)\n'
ON_BOARD = f'{ARM_GCC}set(CMAKE_SYSTEM_NAME Generic)\nset(CMAKE_EXE_LINKER_FLAGS "{BARE_LINK}")\nset(FLAGS {M4})\n'
AS_MODULE = 'set(MODULE "${MODELS}")\n'


def test_the_zephyr_module_names_files_that_exist_and_options_that_cmake_reads(models):
    build = parse_yaml((models / "zephyr/module.yml").read_text("ascii"), "module.yml").content["build"]
    assert (models / build["cmake"] / "CMakeLists.txt").is_file()
    kconfig = models / build["kconfig"]
    (pattern,) = re.findall(r'orsource "(.*)"', kconfig.read_text("ascii"))
    text = "".join(path.read_text("ascii") for path in sorted(kconfig.parent.glob(pattern)))
    options = ["QONNX_MODEL_NET", "QONNX_PORTABLE_NET", "QONNX_MODEL_WAKE", "QONNX_PORTABLE_WAKE"]
    assert re.findall(r"(?m)^config (\w+)", text) == options


def test_the_zephyr_module_builds_the_models_that_kconfig_chooses(tmp_path, models):
    project = Project.write(tmp_path, models, ZEPHYR, before=ON_BOARD + AS_MODULE, uses=("net", "wake"))
    options = ("QONNX_MODEL_NET", "QONNX_MODEL_WAKE", "QONNX_PORTABLE_WAKE", "NETWORKING")
    assert "Give the model another `name:`" in project.configure(*(f"-DCONFIG_{option}=y" for option in options))
    project.build()
    assert project.is_tuned(name="net")
    assert not project.is_tuned(name="wake")
    assert project.optimization_of("net.c") == "-O2"
    assert project.optimization_of("main.c") == "-Os"
    assert "wake" not in project.configure("-UCONFIG_QONNX_MODEL_WAKE")


def test_zephyr_on_a_pc_gets_portable_c(tmp_path, models):
    project = Project.write(tmp_path, models, ZEPHYR, before=f"set(CMAKE_SYSTEM_NAME Generic)\n{AS_MODULE}")
    assert "Warning" not in project.configure("-DCONFIG_QONNX_MODEL_NET=y", "-DCONFIG_ARCH_POSIX=y")
    project.build()
    project.run()


def test_a_zephyr_application_may_add_the_folder_itself(tmp_path, models):
    body = f'{ZEPHYR}add_subdirectory("${{MODELS}}" models)\ntarget_link_libraries(app PRIVATE net::model)'
    project = Project.write(tmp_path, models, body, before=ON_BOARD)
    project.configure()
    project.build()
    assert project.is_tuned()
    assert project.optimization_of("net.c") == "-O2"


def test_the_esp_idf_component_builds_the_tuned_kernels_for_a_c3(tmp_path):
    compiler, *flags = machine_for("rv32").compiler
    add_model(tmp_path / "models", "net", target="esp32c3")
    before = f"""
        set(CMAKE_SYSTEM_NAME Generic)
        set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
        set(CMAKE_C_COMPILER {compiler})
        set(CMAKE_C_FLAGS "{" ".join(flags)}")
    """
    body = f"""
        set(COMPONENT_DIR "${{MODELS}}")
        include("{SDKS}/esp_idf.cmake")
        add_executable(firmware main.c)
        target_link_libraries(firmware __idf_models)
    """
    project = Project.write(tmp_path, tmp_path / "models", body, before=before)
    assert "net: kernels for esp32c3" in project.configure()
    project.build()
    assert project.is_tuned()
    assert project.optimization_of("net.c") == "-O2"
