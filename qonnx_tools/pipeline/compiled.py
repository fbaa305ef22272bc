"""From a QDQ model to C."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from qonnx_tools.codegen import Build, Generated, Options, build, generate
from qonnx_tools.config import Settings
from qonnx_tools.data import Feed
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.lower import lower
from qonnx_tools.passes.base import Cost
from qonnx_tools.pipeline.folder import write_folder
from qonnx_tools.program import MemorySpace, Program, Simulator
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.report.resources import Resources
from qonnx_tools.targets import CORES, PORTABLE
from qonnx_tools.verify import Host, MissingToolError, compare, random_inputs

USUAL_TARGET = "cortex-m4"
"""What passes weigh costs on when no processor is named, as their result may be compiled for one later."""
_CALLS_WITH_STATE = 4
PASSED = "passed: the portable C gives the simulator's bytes"


@dataclass(frozen=True)
class Compiled:
    """A model as C."""

    program: Program
    """Before any optimization. It is the specification of the C."""
    generated: Generated

    @property
    def header(self) -> str:
        return self.generated.header

    @property
    def source(self) -> str:
        return self.generated.source

    @property
    def build(self) -> Build:
        return self.generated.builds[0]

    @property
    def resources(self) -> Resources:
        return Resources.of(self.build)

    @property
    def files(self) -> dict[str, bytes]:
        return {f"{self.generated.name}.h": self.header.encode(), f"{self.generated.name}.c": self.source.encode()}

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes the C file and its header."""
        write_folder(Path(folder), f"{self.generated.name} in C", self.files)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The floats that the C gives for these, by name. Axis 0 counts samples; state starts from its reset."""
        feed = {}
        for port in self.program.inputs:
            feed[port.name] = values = np.asarray(inputs.get(port.name, ()))
            if not values.size or values.size % port.tensor.size or values.shape[-1:] != port.tensor.shape[-1:]:
                raise QonnxError(f'the input "{port.name}" needs samples of the shape {list(port.tensor.shape)}.')
        batched = {port.name for port in self.program.outputs if port.tensor.shape[:1] == (1,)}
        return {name: y[:, 0] if name in batched else y for name, y in Simulator(self.program).predict(feed).items()}

    def probes(self, samples: Iterable[Feed] | None, real: int = 2, random: int = 2) -> list[Array]:
        """Input codes to test with: real samples, which reach the usual paths, then noise, which saturates.

        With state, each counts as several calls. Noise also stands in for samples that are lacking.
        """
        cadence = self.generated.cadence
        calls = _CALLS_WITH_STATE if self.program.buffers(MemorySpace.STATE) else 1
        window, period = (cadence.window, cadence.period) if cadence else (calls, calls)
        feeds = list(islice(cadence.frames(samples or ()) if cadence else samples or (), real * window))
        filling = random_inputs(self.program, real * window + random * period - len(feeds))
        return [
            np.stack([*(port.encode(feed[port.name].reshape(port.tensor.shape)) for feed in feeds), *noise])
            for port, noise in zip(self.program.inputs, filling, strict=True)
        ]

    def self_check(self, probes: Sequence[Array]) -> str:
        """Says what became of it, and raises if the C is wrong."""
        try:
            compare(self.program, self.generated, Host(flags=("-O0",)), probes)
        except MissingToolError as error:
            return f"skipped: {error}"
        return PASSED


def build_for(program: Program, settings: Settings) -> Build:
    options = Options(settings.optimize, settings.flash, settings.ram, settings.skip_zeros)
    return build(program, CORES[settings.target], options)


def compile_qdq(proto: onnx.ModelProto, settings: Settings) -> Compiled:
    settings.require_c()
    program = lower(proto)
    builds = [build_for(program, settings)]
    if builds[0].core.isas:
        builds.append(build(program, PORTABLE, Options(settings.optimize)))
    cadence = Cadence.of(metadata_of(proto))
    return Compiled(program, generate(settings.prefix, *builds, cadence=cadence))


def measure(model: Model, settings: Settings) -> Cost:
    """If the model cannot be made to fit the limits, what it takes at its smallest."""
    program = lower(model.to_proto())
    if settings.target not in CORES or (settings.target == "portable" and not (settings.flash or settings.ram)):
        settings = settings.model_copy(update={"target": USUAL_TARGET})
    try:
        built = build_for(program, settings)
    except QonnxError:
        smallest = {"optimize": "size" if settings.flash else "ram", "flash": None, "ram": None}
        built = build_for(program, settings.model_copy(update=smallest))
    return Cost(built.flash, built.ram, built.cycles)
