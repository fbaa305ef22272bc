"""Whether a model that was exported with a batch above 1 is converted for one sample."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import onnx

from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.config import Settings
from qonnx_tools.data import Data, Samples
from qonnx_tools.data.inputs import model_inputs
from qonnx_tools.data.samples import Shape
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.single_batch import FixedBatchError, SingleBatch, with_single_batch
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops.traits import map_axis
from qonnx_tools.passes.calibrate import saved_shapes
from qonnx_tools.pipeline.start import Start
from qonnx_tools.pipeline.subject import Shapes, Subject
from qonnx_tools.quantizer.plan import PLAN_KEY

KEPT_BATCH_KEY = "qonnx_tools.kept_batch"
"""Metadata of a file whose first axis was kept on purpose, so that a later run keeps it too."""


class BatchChoice(NamedTuple):
    subject: Subject
    is_kept: bool = False
    """On purpose, and not because the samples mix."""
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class BatchChooser:
    whole: Subject
    settings: Settings
    data: dict[str, Data]
    """By role. Each can be read several times."""
    saved: Sequence[Statistics]

    def choose(self) -> BatchChoice:
        whole = self.whole
        first = next((each for each in whole.inputs if not each.is_unused and len(each.sizes or ()) > 1), None)
        if first is None or first.sizes is None or {KEPT_BATCH_KEY, PLAN_KEY} & metadata_of(whole.proto).keys():
            return BatchChoice(whole)
        stated = whole.shapes.get(first.name)
        if stated and not self._asks_for_one_sample():
            return BatchChoice(whole, is_kept=stated[0] > 1)
        batch = first.sizes[0]
        if batch is None or batch == 1 or any(isinstance(data, Samples) for data in self.data.values()):
            return BatchChoice(whole)
        if stated:
            return self._as_asked(first.name, batch)
        if self.saved:
            return self._as_saved(first.name, batch)
        return self._by_data(first.name, batch)

    def _asks_for_one_sample(self) -> bool:
        """Whether `inputs:` has a 1 where the file has a larger size."""
        declared = {each.name: each.sizes or () for each in self.whole.inputs}
        pairs = (zip(shape, declared.get(name, ()), strict=False) for name, shape in self.whole.shapes.items())
        return any(stated == 1 and (size or 1) > 1 for sizes in pairs for stated, size in sizes)

    def _as_asked(self, name: str, batch: int) -> BatchChoice:
        try:
            return BatchChoice(self._subject(self._single(batch)))
        except FixedBatchError as error:
            raise QonnxError(
                f'inputs: the batch of "{name}" cannot become 1, as {error}. Give the shape that the file has.'
            ) from error

    def _as_saved(self, name: str, batch: int) -> BatchChoice:
        """Statistics that do not say what they were gathered on are from when every fixed batch stayed."""
        extent = self.saved[0].inputs.get(name)
        declared = next(each.sizes or () for each in self.whole.inputs if each.name == name)
        if extent and any(size not in (None, held) for size, held in zip(declared, extent.low.shape, strict=False)):
            try:
                return self._reduced(self._single(batch), name)
            except FixedBatchError:
                pass  # They are of another model, as loading them will say.
        return BatchChoice(self.whole, is_kept=True)

    def _by_data(self, name: str, batch: int) -> BatchChoice:
        """Data that is a stack of whole feeds shows that the first axis is part of a sample."""
        fault = self._fault(self.whole)
        if not fault and not self.settings.writes_c:  # Other toolchains get the shapes that they had.
            return BatchChoice(self.whole)
        try:
            single = self._single(batch)
        except FixedBatchError as error:
            if fault and self.data and not self._fault(self._with_rows(batch)):
                raise QonnxError(f"{fault}\n  The batch of {batch} stays, as {error}.") from error
            return BatchChoice(self.whole)
        if not fault and not single.has_weights:
            return BatchChoice(self.whole)
        reduced = self._reduced(single, name)
        own_fault = self._fault(reduced.subject)
        if own_fault and not fault:
            return BatchChoice(self.whole, is_kept=True)
        if own_fault and str(own_fault) != str(fault):
            raise QonnxError(f"{own_fault}\n  Nor is the data for whole batches of {single.batch}. {fault}")
        return reduced

    def _fault(self, subject: Subject) -> QonnxError | None:
        """Why the data does not suit the model."""
        for role, data in self.data.items():
            outcome = subject.tried(data, role)
            if isinstance(outcome, QonnxError) and self.settings.start:
                outcome = Start(subject, self.settings.start).tail.tried(data, role)
            if isinstance(outcome, QonnxError):
                return outcome
        return None

    def _with_rows(self, batch: int) -> Subject:
        """Good only for opening data, of which each row is then a sample."""
        sizes = {each.name: (1, *each.sizes[1:]) for each in self.whole.inputs if each.sizes and each.sizes[0] == batch}
        return replace(self.whole, shapes={**cast(Shapes, sizes), **self.whole.shapes})

    def _single(self, batch: int) -> SingleBatch:
        """The model is loaded with the sizes that the file fixes, and those that are known of the others."""
        declared = {each.name: each.sizes for each in self.whole.inputs}
        known: dict[str, Sequence[int]] = {**saved_shapes(self.saved, self.whole.inputs)}
        if any(None in (sizes or [None]) for sizes in declared.values()):
            opened = (self._with_rows(batch).tried(data, role) for role, data in self.data.items())
            known |= next((samples.shapes for samples in opened if isinstance(samples, Samples)), {})
        shapes = {}
        for name, shape in {**known, **self.whole.shapes}.items():
            sizes = declared.get(name) or shape
            shapes[name] = [fixed or size for fixed, size in zip(sizes, shape, strict=False)]
        try:
            model = replace(self.whole, shapes={}).load(shapes)
        except QonnxError as error:
            raise FixedBatchError(f"the model cannot be loaded: {str(error).rstrip('.')}") from error
        return with_single_batch(model, map_axis)

    def _subject(self, single: SingleBatch) -> Subject:
        shapes = {value.name: shape_of(value) for value in single.model.inputs}
        return replace(self.whole, proto=_with_dynamic_batch(single), shapes={**self.whole.shapes, **shapes})

    def _reduced(self, single: SingleBatch, name: str) -> BatchChoice:
        shape = next(list(value.shape) for value in single.model.inputs if value.name == name)
        shape[single.axes[name]] = single.batch
        warning = (
            f"the fixed batch of {single.batch} is now 1, as its samples do not mix. To keep it, set"
            f" `inputs: {json.dumps({name: shape}, ensure_ascii=False)}`."
        )
        return BatchChoice(self._subject(single), warnings=[warning])


def _with_dynamic_batch(single: SingleBatch) -> onnx.ModelProto:
    """Loading makes that 1 again, and the file that is written then still takes the original's feeds."""
    proto = single.model.export(opset=OPSET)
    for value in (*proto.graph.input, *proto.graph.output):
        if value.name in single.axes:
            value.type.tensor_type.shape.dim[single.axes[value.name]].dim_param = "batch"
    return proto


def kept_shapes(proto: onnx.ModelProto) -> Shapes:
    """Those of the inputs, if the file is one whose batch was kept."""
    return _fixed_shapes(proto) if KEPT_BATCH_KEY in metadata_of(proto) else {}


def with_batch_like(proto: onnx.ModelProto, original: Model) -> onnx.ModelProto:
    """Another tool's result still has the fixed batch that the original may have lost."""
    own = _fixed_shapes(proto)
    if any(own.get(value.name, shape_of(value)) != shape_of(value) for value in original.inputs):
        with suppress(FixedBatchError):
            return _with_dynamic_batch(with_single_batch(Model.from_proto(proto), map_axis))
    return proto


def _fixed_shapes(proto: onnx.ModelProto) -> Shapes:
    inputs = model_inputs(proto, {}, set())
    return {each.name: cast(Shape, each.sizes) for each in inputs if each.sizes and None not in each.sizes}
