"""One CMake project serves all models of a folder."""

import re
import shutil

import pytest

from qonnx_tools.pipeline.folder import write_folder
from tests.firmware.cmake_projects import Project, add_model, attempt, must

pytestmark = pytest.mark.cross


def offered(project):
    return re.findall(r"-- (\w+): (?:portable C|kernels)", project.configure())


def test_one_ctest_runs_each_models_self_test_on_its_own_target(tmp_path, models):
    folder = shutil.copytree(models, tmp_path / "a b")
    must(folder, "cmake", "-S.", "-Bout", "-DCMAKE_TOOLCHAIN_FILE=qemu/toolchain.cmake")
    must(folder, "cmake", "--build", "out")
    assert "0 tests failed out of 2" in must(folder / "out", "ctest", "--output-on-failure")
    assert "RISC-V" in must(folder, "readelf", "--file-header", "out/for_wake/wake_example")

    (folder / "wake_self_test.c").write_text("int wake_self_test(void *arena) { return 1; }\n", "ascii")
    assert "wake_self_test (Failed)" in attempt(folder / "out", "ctest")[1]


def test_the_project_follows_models_as_they_come_and_go(tmp_path):
    folder = tmp_path / "models"
    add_model(folder, "net", target="portable")
    project = Project.write(tmp_path, folder, 'add_subdirectory("${MODELS}" models)')
    assert offered(project) == ["net"]

    add_model(folder, "off", target="portable", firmware=[])
    (folder / "mine.c").write_text("#error not a model\n", "ascii")
    (folder / "mine.h").write_text("/* mine: a header. */\n", "ascii")
    assert "-- off: portable C" in project.build()  # The build itself notices.
    assert offered(project) == ["net", "off"]

    add_model(folder, "off", target="portable")
    add_model(folder, "net", target="portable", firmware=[])
    (folder / "net.c").unlink()
    assert offered(project) == ["off"]

    add_model(folder, "off", target="portable", firmware=[])
    assert not [path for path in folder.rglob("*") if "cmake" in path.name.lower() or path.name == "zephyr"]


def test_a_model_of_an_earlier_version_stays_in_the_project(tmp_path, models):
    files = {path.name: path.read_bytes() for path in models.glob("net*.[ch]")}
    files["net.h"] = files["net.h"].replace(b"NET_PORTABLE_ON_PC", b"UNKNOWN_THEN")
    folder = tmp_path / "models"
    write_folder(folder, "net", files | {"CMakeLists.txt": b"add_library(net_model STATIC net.c)"})
    add_model(folder, "wake", target="portable")
    assert [path.name for path in folder.glob("*CMakeLists*")] == ["CMakeLists.txt"]

    body = 'add_executable(firmware main.c)\nadd_subdirectory("${MODELS}" models)\n'
    body += "target_link_libraries(firmware net::model wake::model)"
    project = Project.write(tmp_path, folder, body, uses=("net", "wake"))
    project.configure()
    project.build()
    project.run()
