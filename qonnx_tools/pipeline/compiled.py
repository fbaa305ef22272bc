"""From a QDQ model to C."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import ArrayLike

from qonnx_tools.codegen import Build, Generated, Options, build, generate
from qonnx_tools.codegen.selection.search import nearest_build
from qonnx_tools.config import Settings
from qonnx_tools.data import Feed
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph.classes import class_names
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.lower import lower
from qonnx_tools.pipeline.fitting import fit
from qonnx_tools.pipeline.folder import write_folder
from qonnx_tools.pipeline.footprint import Footprint, resources_of
from qonnx_tools.program import MemorySpace, Port, Program, Simulator
from qonnx_tools.program.cadence import Cadence
from qonnx_tools.report.resources import Resources
from qonnx_tools.targets import PORTABLE
from qonnx_tools.verify.inputs import padded_with_noise

_CALLS_WITH_STATE = 4
"""The calls that one test sample stands for, in a model that has state but does not stream."""


@dataclass(frozen=True)
class Compiled:
    """A model as C."""

    program: Program
    """Before any optimization. It is the specification of the C."""
    generated: Generated
    qdq: onnx.ModelProto
    """What it was made from."""
    footprint: Footprint | None = None
    """What was held to the limits, if there are any."""
    twin_apart: Generated | None = None
    """The portable C, if `generated` leaves it out."""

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
    def for_host(self) -> Generated:
        """The C that this machine builds, whose last build is portable."""
        return self.twin_apart or self.generated

    @property
    def resources(self) -> Resources:
        return resources_of(self.build, self.footprint)

    @property
    def files(self) -> dict[str, bytes]:
        name = self.generated.name
        return {f"{name}.h": self.header.encode(), f"{name}.c": self.source.encode()}

    def save(self, folder: str | PathLike[str]) -> None:
        """Writes the C file and its header."""
        write_folder(Path(folder), f"{self.generated.name} in C", self.files)

    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The floats that the C gives for these, by name. Axis 0 counts samples; state starts from its reset."""
        if not isinstance(inputs, Mapping):
            names = ", ".join(f'"{port.name}"' for port in self.program.inputs)
            raise QonnxError(f"predict takes a dictionary with an array for each input: {names}.")
        feed = {}
        for port in self.program.inputs:
            values = np.asarray(inputs.get(port.name, ()))
            is_whole_samples = values.size > 0 and values.size % port.tensor.size == 0
            if not is_whole_samples or (port.tensor.size > 1 and values.shape[-1:] != port.shape[-1:]):
                raise QonnxError(f'the input "{port.name}" needs samples of the shape {list(port.shape)}.')
            feed[port.name] = values
        outputs = Simulator(self.program).predict(feed)
        # The axis of samples takes the place of the model's own batch axis.
        batched = {port.name for port in self.program.outputs if _has_batch_axis(port)}
        return {name: values[:, 0] if name in batched else values for name, values in outputs.items()}

    def test_inputs(self, samples: Iterable[Feed] | None, *, real: int = 2, random: int = 2) -> list[Array]:
        """Codes for each input: `real` samples, which reach the usual paths, then `random` of noise, which saturates.

        With state, each counts as several calls. Noise also stands in for samples that are lacking.
        """
        feeds: Iterable[Mapping[str, Array]] = samples or ()
        if cadence := self.generated.cadence:
            feeds = cadence.frames(feeds)
            real_calls = real * cadence.window
            random_calls = random * cadence.period
        else:
            calls = _CALLS_WITH_STATE if self.program.buffers(MemorySpace.STATE) else 1
            real_calls = real * calls
            random_calls = random * calls
        return padded_with_noise(self.program, list(islice(feeds, real_calls)), real_calls + random_calls)


def _has_batch_axis(port: Port) -> bool:
    return port.tensor.shape[:1] == (1,) and not (port.length and port.length.axis == 0)


def compile_qdq(proto: onnx.ModelProto, settings: Settings) -> Compiled:
    settings.require_c()
    program = lower(proto)
    metadata = metadata_of(proto)
    built, taken = fit(program, settings, metadata)
    generated = partial(
        generate,
        settings.prefix,
        cadence=Cadence.of(metadata),
        classes=class_names(metadata),
        model_hash=hashlib.sha256(proto.SerializeToString()).hexdigest(),
    )
    if not built.core.isas:
        return Compiled(program, generated(built), proto, taken)
    options = Options(settings.optimize, keep_inputs=settings.keep_inputs, step_cycles=settings.step_cycles)
    twin = nearest_build(program, PORTABLE, options)  # Its steps are longer, if they have to be.
    if settings.portable_twin:
        return Compiled(program, generated(built, twin), proto, taken)
    return Compiled(program, generated(built), proto, taken, twin_apart=generated(twin))


def portable_c(program: Program) -> Generated:
    """For running on this machine."""
    return generate("net", build(program, PORTABLE))
