"""The files for each value of the `firmware` key."""

from collections.abc import Collection, Sequence
from importlib import resources
from typing import Any

from qonnx_tools.codegen import Generated
from qonnx_tools.codegen.emit.unit import c_type, initializer, render
from qonnx_tools.data import Samples
from qonnx_tools.firmware.test_data import array_samples, encoded_rows, label_stream
from qonnx_tools.fixedpoint import Array
from qonnx_tools.program import MemorySpace, Program, Simulator
from qonnx_tools.verify import emulator_for
from qonnx_tools.verify.compare import as_bytes
from qonnx_tools.verify.machines import SUPPORT

Files = dict[str, bytes]
"""By their path below the output folder."""

SELF_TEST_BYTES = 4096
"""The flash that a self-test's samples may take, unless the first alone takes more."""


def package(
    wanted: Collection[str], generated: Generated, program: Program, probes: Sequence[Array], samples: Samples | None
) -> Files:
    """`probes` are input codes for the self-test, and `samples` the labelled test data."""
    packager, files = _Packager(generated, program), Files()
    if set(wanted) - {"test_data"}:
        files |= packager.self_test(probes)
    if "arduino" in wanted:
        files |= packager.arduino(files)
    if "example" in wanted or "cmake" in wanted:
        files["example/main.c"] = packager.file("main.c")
    if "cmake" in wanted:
        files |= packager.cmake()
    if "test_data" in wanted and samples:
        files |= packager.test_data(samples)
    return files


class _Packager:
    def __init__(self, generated: Generated, program: Program) -> None:
        self._generated, self._program, self._name = generated, program, generated.name
        self._emulator = emulator_for(generated.builds[0].core)

    def file(self, template: str, **values: Any) -> bytes:
        text = (resources.files(__package__) / "templates" / f"{template}.j2").read_text("utf-8")
        values |= {
            "name": self._name,
            "NAME": self._name.upper(),
            "program": self._program,
            "has_state": bool(self._program.buffers(MemorySpace.STATE)),
            "core": self._generated.builds[0].core,
            "emulator": self._emulator,
            "c_type": c_type,
            "initializer": initializer,
        }
        return f"{render(text, **values)}\n".encode()

    def _pair(self, stem: str, **values: Any) -> Files:
        return {f"{self._name}_{stem}.{kind}": self.file(f"{stem}.{kind}", **values) for kind in "hc"}

    def self_test(self, probes: Sequence[Array]) -> Files:
        sample_bytes = sum(port.tensor.nbytes for port in (*self._program.inputs, *self._program.outputs))
        # Only a second call shows whether state is kept, and only a whole window runs every layer.
        cadence, has_state = self._generated.cadence, bool(self._program.buffers(MemorySpace.STATE))
        count = max(SELF_TEST_BYTES // sample_bytes, cadence.window if cadence else 1 + has_state)
        inputs = [codes[:count] for codes in probes]
        outputs = Simulator(self._program).run(inputs)
        return self._pair("self_test", inputs=list(map(as_bytes, inputs)), outputs=list(map(as_bytes, outputs)))

    def arduino(self, self_test: Files) -> Files:
        name, generated = self._name, self._generated
        sources = {f"{name}.h": generated.header.encode(), f"{name}.c": generated.source.encode(), **self_test}
        files = {f"src/{file}": content for file, content in sources.items()}
        files |= {file: self.file(file) for file in ("library.properties", "library.json")}
        files[f"examples/{name}_example/{name}_example.ino"] = self.file("example.ino")
        return {f"arduino/{name}/{file}": content for file, content in files.items()}

    def cmake(self) -> Files:
        files = {"CMakeLists.txt": self.file("CMakeLists.txt")}
        if self._emulator:
            files["qemu/toolchain.cmake"] = self.file("toolchain.cmake")
            files["qemu/start.c"] = self._emulator.startup.read_bytes()
            files |= {f"qemu/{file}": (SUPPORT / file).read_bytes() for file in ("exchange.h", "memory.ld")}
        return files

    def test_data(self, samples: Samples) -> Files:
        assert samples.labels is not None
        rows, labels = encoded_rows(self._program, self._generated.cadence, samples), samples.labels.astype("uint8")
        chosen = array_samples(rows)
        files = self._pair("test_data", rows=rows[:chosen], labels=labels[:chosen])
        return files | {f"{self._name}_test_data.bin": label_stream(rows, labels)}
