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
from qonnx_tools.data.inputs import Input, model_inputs
from qonnx_tools.data.samples import Shape
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, shape_of
from qonnx_tools.graph.reader import metadata_of
from qonnx_tools.graph.single_batch import KEPT_BATCH_KEY, FixedBatchError, SingleBatch, with_single_batch
from qonnx_tools.graph.writer import OPSET
from qonnx_tools.ops.traits import map_axis
from qonnx_tools.passes.calibrate import saved_shapes
from qonnx_tools.pipeline.start import Start
from qonnx_tools.pipeline.subject import Shapes, Subject
from qonnx_tools.quantizer.plan import PLAN_KEY


class BatchChoice(NamedTuple):
    subject: Subject
    is_kept: bool = False
    """Whether the first axis is above 1, and stays so."""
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
        first = self._first_input()
        if first is None or first.sizes is None:
            return BatchChoice(whole)
        batch = first.sizes[0] or 1
        stated = whole.shapes.get(first.name)
        is_settled = {KEPT_BATCH_KEY, PLAN_KEY} & metadata_of(whole.proto).keys()
        has_opened_data = any(isinstance(data, Samples) for data in self.data.values())
        reduced = None
        if batch > 1 and stated and self._asks_for_one_sample():
            reduced = self._as_asked(first.name, batch)
        elif batch > 1 and not (stated or is_settled or has_opened_data):
            reduced = self._as_saved(first.name, batch) if self.saved else self._by_data(first.name, batch)
        return reduced or BatchChoice(whole, is_kept=(stated[0] if stated else batch) > 1)

    def _first_input(self) -> Input | None:
        """The first that could have a batch axis."""
        try:
            return next((each for each in self.whole.inputs if not each.is_unused and len(each.sizes or ()) > 1), None)
        except QonnxError:  # One is no tensor, which `start:` may yet cut off.
            return None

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

    def _as_saved(self, name: str, batch: int) -> BatchChoice | None:
        """Statistics that do not say what they were gathered on are from when every fixed batch stayed."""
        extent = self.saved[0].inputs.get(name)
        declared = next(each.sizes or () for each in self.whole.inputs if each.name == name)
        if extent and any(size not in (None, held) for size, held in zip(declared, extent.low.shape, strict=False)):
            with suppress(FixedBatchError):  # They are of another model, as loading them will say.
                return self._reduced(self._single(batch), name)
        return None

    def _by_data(self, name: str, batch: int) -> BatchChoice | None:
        """Data that is a stack of whole feeds shows that the first axis is part of a sample."""
        fault = self._fault(self.whole)
        if not fault and not self.settings.writes_c:  # Other toolchains get the shapes that they had.
            return None
        try:
            single = self._single(batch)
        except FixedBatchError as error:
            if fault and self.data and not self._fault(self._with_rows(batch)):
                raise QonnxError(f"{fault}\n  The batch of {batch} stays, as {error}.") from error
            return None
        if not fault and not single.has_weights:
            return None
        reduced = self._reduced(single, name)
        own_fault = self._fault(reduced.subject)
        if own_fault and not fault:
            return None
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
    single.model.metadata.pop(KEPT_BATCH_KEY, None)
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
