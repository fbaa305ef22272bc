"""A model that starts at inner tensors, and data that is for those or for the inputs that it had."""

from collections.abc import Sequence
from dataclasses import replace

from qonnx_tools.data import Data, DataSource, Samples
from qonnx_tools.data.computed import ComputedSamples
from qonnx_tools.data.pixels import require_known_scales
from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.graph import Model
from qonnx_tools.graph.dependence import needed_names
from qonnx_tools.graph.inner_start import measured_values, start_at
from qonnx_tools.graph.interface import require_computed
from qonnx_tools.graph.nodes import UnsupportedError
from qonnx_tools.graph.state import record_state, recorded_state
from qonnx_tools.pipeline.subject import Shapes, Subject, with_sample


class Start:
    """`tail` is what is converted. Its dynamic sizes are fixed when data for the original inputs is opened."""

    def __init__(self, whole: Subject, names: Sequence[str]) -> None:
        proto = whole.proto
        self._computed = {name for node in proto.graph.node for name in node.output if name}
        require_computed("start", names, self._computed)
        if whole.cut_at:
            require_computed("outputs", whole.cut_at, self._computed)
        self._names = names
        self._stated = whole.shapes
        self._own_inputs = {value.name for value in proto.graph.input}
        own_shapes = {name: shape for name, shape in whole.shapes.items() if name in self._own_inputs}
        self._whole = replace(whole, shapes=own_shapes)
        shown = [value.name for value in proto.graph.output if value.name not in whole.state.values()]
        self._results = list(whole.cut_at) or shown or list(whole.state.values())
        try:
            head = self._head({})
        except QonnxError:  # It has dynamic sizes or faulty nodes, and is needed only for data that feeds it.
            head = None
        self.tail = self._tail(head)

    def open(self, data: Data, role: str, like: Samples | None = None) -> Samples:
        data, sample = with_sample(data, role)
        if not self._is_for_whole(sample, role):
            return self.tail.open(data, role, like)
        given = self._whole.open(data, role, like)
        try:
            head = self._head(given.shapes)
            require_known_scales(head, given)
            self.tail = self._tail(head)
            return ComputedSamples(given, head, [each.name for each in self.tail.inputs])
        except UnsupportedError as error:
            raise QonnxError(
                f"{given.source}: is for the model's own inputs, and the part before `start:` cannot be run:"
                f" {error.cause} Give data for {some_of(self._names)} instead."
            ) from error

    def _head(self, shapes: Shapes) -> Model:
        whole = self._whole
        graph = whole.proto.graph
        measured = measured_values(graph, self._names, [*self._results, *whole.state.values()])
        ends = [*self._names, *(name for name in measured if name in self._computed)]
        has_state = not needed_names(graph, ends, lambda _: False).isdisjoint(whole.state)
        head = replace(whole, cut_at=ends, state=whole.state if has_state else {}).load(shapes)
        record_state(
            head.metadata, {each.name: whole.state[each.name] for each in head.inputs if each.name in whole.state}
        )
        return head

    def _tail(self, head: Model | None) -> Subject:
        proto = start_at(self._whole.proto, self._names, self._results, self._whole.state, head)
        gone = self._own_inputs - {value.name for value in proto.graph.input}
        shapes = {name: shape for name, shape in self._stated.items() if name not in gone}
        return replace(self._whole, proto=proto, shapes=shapes, state=recorded_state(proto), cut_at=())

    def _is_for_whole(self, sample: Data, role: str) -> bool:
        """By what the config says, by the names of the arrays, or else by their shapes."""
        if isinstance(sample, Samples):
            return not sample.shapes.keys() >= set(self._names)
        if isinstance(sample, DataSource) and sample.feeds:
            return sample.feeds == "inputs"
        as_tail, as_whole = (subject.tried(sample, role) for subject in (self.tail, self._whole))
        if isinstance(as_tail, QonnxError) and isinstance(as_whole, QonnxError):
            if str(as_tail) == str(as_whole):
                raise as_tail
            raise QonnxError(f"{as_tail}\n  Nor is the data for the inputs before `start:`. {as_whole}")
        if isinstance(as_tail, QonnxError) or isinstance(as_whole, QonnxError):
            return isinstance(as_tail, QonnxError)
        if as_whole.is_recorded:
            return True
        named = [isinstance(each.tried(sample, role, by_name=True), Samples) for each in (self.tail, self._whole)]
        if named[0] != named[1]:
            return named[1]
        raise QonnxError(
            f"{as_tail.source}: fits both {some_of(self._names)} and the model's own inputs. Name its arrays after the"
            f" one or the other, or say which it is for with `{role}: {{path: ..., feeds: start}}` or `feeds: inputs`."
        )
