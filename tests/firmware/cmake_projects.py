"""Users' CMake projects round an output folder."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from qonnx_tools import convert
from tests.builder import Builder
from tests.projects import write_project

ARM_GCC = "set(CMAKE_C_COMPILER arm-none-eabi-gcc)\nset(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)\n"
M4 = "-mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16"
BARE_LINK = "-nostartfiles -Wl,-e,main"


def add_model(folder, name, **keys):
    b = Builder()
    model = b.model(b.Gemm(b.input(1, 16, name="x"), b.weights(16, 8)))
    keys = {"name": name, "output": str(folder), "firmware": "cmake"} | keys
    config = write_project(folder.parent / f"source of {name}", model, samples=8, **keys)
    with pytest.MonkeyPatch.context() as patch:  # Each model's report makes way for the next one's, with a warning.
        patch.setattr("warnings.warn", lambda *_, **__: None)
        return convert(config)


def main_for(*names):
    lines = [f'#include "{name}.h"\n#include "{name}_self_test.h"' for name in names]
    lines += [
        f"static uint8_t {name}_arena[{name.upper()}_ARENA_BYTES] __attribute__((aligned(16)));" for name in names
    ]
    tests = " || ".join(f"({name}_run({name}_arena), {name}_self_test({name}_arena))" for name in names)
    return "\n".join([*lines, f"int main(void) {{ return {tests}; }}\n"])


def attempt(folder, *command):
    """Whether it succeeded, and all that it printed, on one line, as CMake wraps its messages."""
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    return done.returncode == 0, " ".join((done.stdout + done.stderr).split())


def must(folder, *command):
    succeeded, printed = attempt(folder, *command)
    assert succeeded, printed
    return printed


@dataclass
class Project:
    folder: Path

    @classmethod
    def write(cls, folder, models, body, *, before="", uses=("net",), languages="C"):
        """`body` may name the output folder as ${MODELS}."""
        folder.mkdir(exist_ok=True)
        start = f'cmake_minimum_required(VERSION 3.13)\nset(MODELS "{models.as_posix()}")\n{before}\n'
        (folder / "CMakeLists.txt").write_text(f"{start}project(f {languages})\n{body}\n", "utf-8")
        (folder / "main.c").write_text(main_for(*uses), "ascii")
        return cls(folder)

    def configure(self, *options):
        return must(self.folder, "cmake", "-S.", "-Bout", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON", *options)

    def build(self):
        return must(self.folder, "cmake", "--build", "out")

    def build_error(self):
        succeeded, printed = attempt(self.folder, "cmake", "--build", "out")
        assert not succeeded
        return printed

    def run(self):
        must(self.folder, str(self.folder / "out/firmware"))

    def is_tuned(self, program="firmware", name="net"):
        symbols = must(self.folder, "readelf", "--wide", "--symbols", f"out/{program}").split()
        assert (f"{name}_run" in symbols) != (f"{name}_run_portable" in symbols)
        return f"{name}_run" in symbols

    def options_of(self, file):
        entries = json.loads((self.folder / "out/compile_commands.json").read_text("utf-8"))
        return next(entry["command"].split() for entry in entries if entry["file"].endswith(f"/{file}"))

    def optimization_of(self, file):
        return [option for option in self.options_of(file) if option.startswith("-O")][-1]
