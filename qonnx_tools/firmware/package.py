"""The files for each value of the `firmware` key."""

import re
from collections.abc import Collection, Sequence
from importlib import resources
from typing import Any

import numpy as np

from qonnx_tools.codegen import Generated
from qonnx_tools.codegen.emit.unit import initializer, render
from qonnx_tools.data import Samples
from qonnx_tools.firmware.arduino import architectures, library_name, sketch_name
from qonnx_tools.firmware.test_data import array_samples, encoded_rows, label_stream
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace, Program, Simulator
from qonnx_tools.program.scaling import ChannelScales, output_scaling
from qonnx_tools.verify import emulator_for
from qonnx_tools.verify.inputs import as_bytes
from qonnx_tools.verify.machines import SUPPORT, Emulator

Files = dict[str, bytes]
"""By their path below the output folder."""

SELF_TEST_BYTES = 4096
"""The flash that a self-test's samples may take, unless the first alone takes more."""

_CMAKE_FILES = (
    "CMakeLists.txt",
    *(f"cmake/qonnx_{part}.cmake" for part in ("models", "code", "flags", "examples")),
    "idf_component.yml",
    "zephyr/module.yml",
    "zephyr/Kconfig",
)


def is_common(file: str) -> bool:
    """Whether a file serves all models in its folder, so that any of them may renew it."""
    return file in _CMAKE_FILES or file.startswith("qemu/")


def _common_file(file: str) -> bytes:
    return (resources.files(__package__) / "common" / file).read_bytes()


def package(
    wanted: Collection[str],
    generated: Generated,
    program: Program,
    *,
    self_test_inputs: Sequence[Array],
    test_data: Samples | None,
) -> Files:
    packager = _Packager(generated, program)
    files: Files = {}
    if any(extra != "test_data" for extra in wanted):  # All the others run the self-test.
        self_test = packager.self_test(self_test_inputs)
        files |= self_test
        if "arduino" in wanted:
            files |= packager.arduino(self_test)
    if "example" in wanted or "cmake" in wanted:
        files["example/main.c"] = packager.example()
    if "cmake" in wanted:
        files |= packager.cmake()
    if "test_data" in wanted and test_data:
        files |= packager.test_data(test_data)
    return files


class _Packager:
    def __init__(self, generated: Generated, program: Program) -> None:
        self._generated = generated
        self._program = program
        self._name = generated.name
        self._core = generated.builds[0].core
        self._emulator = emulator_for(self._core)
        self._has_state = bool(program.buffers(MemorySpace.STATE))

    def render(self, template: str, **values: Any) -> bytes:
        text = (resources.files(__package__) / "templates" / f"{template}.j2").read_text("utf-8")
        values |= {
            "name": self._name,
            "NAME": self._name.upper(),
            "program": self._program,
            "has_state": self._has_state,
            "core": self._core,
            "emulator": self._emulator,
            "initializer": initializer,
        }
        return f"{render(text, **values)}\n".encode()

    def _header_and_source(self, stem: str, **values: Any) -> Files:
        return {f"{self._name}_{file}": self.render(file, **values) for file in (f"{stem}.h", f"{stem}.c")}

    def _fill_inputs(self) -> str:
        """The statements that both examples start with."""
        return self.render("fill_inputs.c").decode().rstrip() + "\n"

    def example(self) -> bytes:
        scaling = output_scaling(self._program.outputs[0])
        has_channel_scales = isinstance(scaling, ChannelScales)
        compares = bool(scaling) or self._program.outputs[0].tensor.is_float
        return self.render(
            "main.c", fill_inputs=self._fill_inputs(), compares=compares, has_channel_scales=has_channel_scales
        )

    def self_test(self, inputs: Sequence[Array]) -> Files:
        call_bytes = sum(port.tensor.nbytes for port in (*self._program.inputs, *self._program.outputs))
        calls = max(SELF_TEST_BYTES // call_bytes, self._min_self_test_calls())
        stored = [codes[:calls] for codes in inputs]
        outputs = Simulator(self._program).run(stored)
        rows = [as_bytes(codes) for codes in stored]
        if keeps_inputs := self._generated.builds[0].program.keeps_inputs:  # Each sample then starts on a word.
            rows = [np.pad(each, ((0, 0), (0, -each.shape[1] % 4))) for each in rows]
        return self._header_and_source(
            "self_test", inputs=rows, outputs=[as_bytes(codes) for codes in outputs], keeps_inputs=keeps_inputs
        )

    def _min_self_test_calls(self) -> int:
        if cadence := self._generated.cadence:
            return cadence.window  # Only a whole window runs every layer.
        if self._has_state:
            return 2  # Only a second call shows whether state is kept.
        return 1

    def arduino(self, self_test: Files) -> Files:
        name = self._name
        sources = {f"{name}.h": self._generated.header.encode(), f"{name}.c": self._generated.source.encode()}
        files = {f"src/{file}": content for file, content in (sources | self_test).items()}
        library = library_name(name)
        sketch = sketch_name(name)
        for file in ("library.properties", "library.json", "README.md"):
            files[file] = self.render(file, library=library, sketch=sketch, architectures=architectures(self._core))
        files[f"examples/{sketch}/{sketch}.ino"] = self.render("example.ino", fill_inputs=self._fill_inputs())
        return {f"arduino/{library}/{file}": content for file, content in files.items()}

    def cmake(self) -> Files:
        files = {file: _common_file(file) for file in _CMAKE_FILES}
        files[f"zephyr/{self._name}.kconfig"] = self.render("model.kconfig", has_twin=len(self._generated.builds) > 1)
        if self._emulator:
            files |= self._qemu(self._emulator)
        return files

    def _qemu(self, emulator: Emulator) -> Files:
        # As CMake's MAKE_C_IDENTIFIER spells it, by which the project finds a model's toolchain.
        target = re.sub(rb"^(?=\d)|\W", b"_", self._core.name.encode()).decode()
        startup = f"{target}_start.c" if emulator.board.startup else "start.c"
        return {
            "qemu/toolchain.cmake": _common_file("qemu/toolchain.cmake"),
            f"qemu/{target}/toolchain.cmake": self.render("toolchain.cmake", target=target, startup=startup),
            f"qemu/{startup}": emulator.startup.read_bytes(),
            "qemu/exchange.h": (SUPPORT / "exchange.h").read_bytes(),
            "qemu/memory.ld": (SUPPORT / "memory.ld").read_bytes(),
        }

    def test_data(self, samples: Samples) -> Files:
        assert samples.labels is not None
        rows = encoded_rows(self._program, self._generated.cadence, samples)
        labels = samples.labels.astype("uint8")
        count = array_samples(rows)
        files = self._header_and_source("test_data", rows=rows[:count], labels=labels[:count])
        files[f"{self._name}_test_data.bin"] = label_stream(rows, labels)
        return files
