"""The library's metadata, against the rules of Arduino Lint that can be checked without a network."""

import json
import re
from urllib.parse import urlparse

import pytest

from qonnx_tools.firmware.arduino import architectures
from qonnx_tools.targets import CORES
from tests.firmware.cmake_projects import add_model

REQUIRED = ("name", "version", "author", "maintainer", "sentence", "paragraph", "category", "url", "architectures")
FILE_NAME = r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,62}"


@pytest.mark.parametrize("name", ["net", "ArduinoWake", "k" * 64])
def test_the_metadata_follows_the_library_specification(tmp_path, name):
    add_model(tmp_path / "out", name, target="portable", firmware="arduino")
    (library,) = (tmp_path / "out/arduino").iterdir()
    fields = dict(line.split("=", 1) for line in (library / "library.properties").read_text("utf-8").splitlines())
    assert all(fields[key] for key in REQUIRED)
    assert fields["name"] == library.name
    assert re.fullmatch(FILE_NAME, library.name)
    assert not library.name.lower().startswith("arduino")
    assert re.fullmatch(r"\d+\.\d+\.\d+", fields["version"])
    assert not fields["paragraph"].startswith(fields["sentence"])
    assert urlparse(fields["url"]).scheme == "https"
    assert (library / "src" / fields["includes"]).is_file()
    assert (library / "README.md").is_file()

    (sketch,) = library.rglob("*.ino")
    assert sketch == library / "examples" / sketch.stem / sketch.name
    assert re.fullmatch(FILE_NAME, sketch.stem)

    manifest = json.loads((library / "library.json").read_text("utf-8"))
    assert (manifest["name"], manifest["version"]) == (fields["name"], fields["version"])


@pytest.mark.parametrize(
    ("target", "listed", "unlisted"),
    [
        ("portable", "*", "avr"),
        ("nrf52840", "mbed_nano", "mbed_rp2040"),
        ("cortex-m4", "renesas_uno", "avr"),
        ("rp2040", "mbed_rp2040", "esp32"),
        ("imxrt1060", "avr", "sam"),
        ("esp32c3", "esp32", "samd"),
    ],
)
def test_the_architectures_are_those_that_can_run_the_kernels(target, listed, unlisted):
    assert listed in architectures(CORES[target])
    assert unlisted not in architectures(CORES[target])
