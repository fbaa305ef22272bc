import pytest

from tests.firmware.cmake_projects import add_model
from tests.programs import machine_for


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder that no test changes, with `net` for a Cortex-M4 and `wake` for RISC-V."""
    machine_for("cortex-m4")
    machine_for("rv32")
    folder = tmp_path_factory.mktemp("cmake") / "two models [1]"
    add_model(folder, "net", target="cortex-m4")
    add_model(folder, "wake", target="rv32")
    return folder
