"""WHILE with a fixed number of steps, as converters write recurrent layers, becomes a Scan."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from qonnx_tools.fixedpoint import Array
from qonnx_tools.frontends.rewriter import Operand, integers
from qonnx_tools.frontends.tflite.flatbuffer import CannotReadError, Operator, Subgraph, Tensor
from qonnx_tools.frontends.tflite.graph import Graph, as_array, is_constant
from qonnx_tools.frontends.tflite.layer import FROM_SOURCE, Layer, Stored, translates
from qonnx_tools.frontends.tflite.scope import Scope
from qonnx_tools.frontends.tflite.state import State
from qonnx_tools.graph.limits import MAX_ITERATIONS


class _ListWrite(NamedTuple):
    """A step sets one row of a list: the loop variable is `item` at the row that `start` begins with."""

    item: Tensor
    start: Tensor


def _needed(subgraph: Subgraph, results: Iterable[Tensor], given: Collection[Tensor] = ()) -> list[Operator]:
    """The operators that compute the results from the inputs and from what is given."""
    wanted = set(results)
    found = []
    for operator in reversed(subgraph.operators):
        if not operator.outputs or any(each in wanted and each not in given for each in operator.outputs):
            found.append(operator)
            wanted.update(filter(None, operator.inputs))
    return found[::-1]


def _variables_behind(subgraph: Subgraph, results: list[Tensor], given: Collection[Tensor] = ()) -> set[int]:
    read = {*results, *(each for operator in _needed(subgraph, results, given) for each in operator.inputs)}
    return {place for place, tensor in enumerate(subgraph.inputs) if tensor in read}


class _Loop:
    """A loop variable is known by its place among the inputs."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.condition, self.body = (
            layer.scope.file.subgraphs[layer.option(f"{key}SubgraphIndex")] for key in ("cond", "body")
        )
        self.first = [layer.stored(place) for place in layer.indices]
        self.invariant = {place for place in layer.indices if self.body.inputs[place] is self.body.outputs[place]}
        self.known = self._known_ahead()
        self.steps = self._count()

    def _known_ahead(self) -> set[int]:
        """Counters, and constants that are only carried."""
        body = self.body
        known = {place for place, value in enumerate(self.first) if is_constant(value)}
        known = {place for place in known if place in self.invariant or body.inputs[place].dtype.kind in "ib"}
        while unknown := {place for place in known if not _variables_behind(body, [body.outputs[place]]) <= known}:
            known -= unknown
        return known

    def _evaluate(self, subgraph: Subgraph, results: list[Tensor], values: dict[int, Operand]) -> list[Array]:
        scope = self.layer.scope.inner(Graph(), State(None))
        scope.bind_all((subgraph.inputs[place] for place in values), values.values())
        scope.translate(_needed(subgraph, results))
        return [as_array(scope.read(tensor)) for tensor in results]

    def _count(self) -> list[dict[int, Operand]]:
        """The known variables before each step, and after the last."""
        if not _variables_behind(self.condition, self.condition.outputs) <= self.known:
            raise CannotReadError(f"the data or a dynamic size decides its number of steps. {FROM_SOURCE}")
        places = sorted(self.known)
        steps = [{place: self.first[place] for place in places}]
        while self._evaluate(self.condition, self.condition.outputs, steps[-1])[0].all():
            if len(steps) > MAX_ITERATIONS:
                raise CannotReadError(f"it takes more than {MAX_ITERATIONS:,} steps. Use a shorter sequence")
            following = self._evaluate(self.body, [self.body.outputs[place] for place in places], steps[-1])
            steps.append(dict(zip(places, following, strict=True)))
        return steps

    def _is_known(self, tensor: Tensor | None) -> bool:
        return tensor is not None and _variables_behind(self.body, [tensor]) <= self.known

    def _in_each_step(self, tensor: Tensor) -> Array:
        return np.stack([self._evaluate(self.body, [tensor], values)[0] for values in self.steps[:-1]])

    def _list_write(self, place: int) -> _ListWrite | None:
        """As converters write `TensorListSetItem`: an update of a row, or a join of the rows before and after it."""
        body = self.body
        rows = body.inputs[place]
        producers = {tensor: operator for operator in body.operators for tensor in operator.outputs}
        writer = producers.get(body.outputs[place])
        if writer is None or len(writer.inputs) != 3:
            return None
        before, item, after = writer.inputs
        start = after if writer.kind == "DYNAMIC_UPDATE_SLICE" and before is rows else None
        cuts = [producers.get(each) for each in (before, after) if each]
        if writer.kind == "CONCATENATION" and not writer.options.get("axis"):
            head, tail = cuts
            if head and tail and all(cut.kind == "SLICE" and cut.inputs[0] is rows for cut in (head, tail)):
                start = head.inputs[2] if self._surround_one_row(head, tail) else None
        if item is None or start is None or item.shape != (1, *rows.shape[1:]) or not self._is_known(start):
            return None
        others = [tensor for other, tensor in enumerate(body.outputs) if other != place]
        is_read = place in _variables_behind(body, [item, *others])
        return None if is_read else _ListWrite(item, start)

    def _surround_one_row(self, head: Operator, tail: Operator) -> bool:
        limits = [each for cut in (head, tail) for each in cut.inputs[1:] if each and self._is_known(each)]
        if len(limits) < 4:
            return False
        head_start, head_size, tail_start, tail_size = (self._in_each_step(each)[:, 0] for each in limits)
        return bool(((head_start == 0) & (tail_start == head_size + 1) & (tail_size == -1)).all())

    def _frames(self) -> dict[Tensor, Operand]:
        """What each step gathers from a sequence that does not change, for all the steps."""
        layer = self.layer
        sequences = {self.body.inputs[place]: place for place in self.invariant}
        frames = {}
        for operator in self.body.operators:
            if operator.kind != "GATHER" or operator.options.get("axis") or operator.options.get("batchDims"):
                continue
            sequence, index = operator.inputs
            if sequence in sequences and sequence and index and self._is_known(index):
                rows = integers(self._in_each_step(index))
                whole = self.first[sequences[sequence]]
                is_whole = np.array_equal(rows, np.arange(sequence.sizes[0] or 0))
                frames[operator.outputs[0]] = whole if is_whole else layer.add("Gather", whole, rows)
        return frames

    def results(self) -> list[Operand]:
        layer, body = self.layer, self.body
        results = [self.steps[-1].get(place, value) for place, value in enumerate(self.first)]
        changing = [place for place in layer.indices if place not in self.known | self.invariant]
        if len(self.steps) == 1 or not changing:
            return results
        writes = {place: write for place in changing if (write := self._list_write(place))}
        carried = [place for place in changing if place not in writes]
        ends = [*(body.outputs[place] for place in carried), *(write.item for write in writes.values())]
        scanned = self._frames()
        counters = (self.known - self.invariant) & _variables_behind(body, ends, scanned)
        for place in sorted(counters if counters or scanned else self.known - self.invariant):
            scanned[body.inputs[place]] = self._in_each_step(body.inputs[place])

        inner = self._step([body.inputs[place] for place in carried] + list(scanned), ends)
        operands = [*(self.first[place] for place in carried), *scanned.values()]
        layer.graph.layer = layer.operator.name
        found = layer.graph.add_node("Scan", len(ends), *operands, body=inner.graph.proto, num_scan_inputs=len(scanned))
        for place, value in zip([*carried, *writes], found, strict=True):
            results[place] = self._written(place, writes[place], value) if place in writes else value
        return results

    def _step(self, inputs: list[Tensor], ends: list[Tensor]) -> Scope:
        graph = Graph(self.layer.graph)
        scope = self.layer.scope.inner(graph, State(None))
        for place in self.invariant:
            scope.bind(self.body.inputs[place], self.first[place])
        scope.bind_all(inputs, [graph.input(tensor.dtype, tensor.sizes) for tensor in inputs])
        scope.translate(_needed(self.body, ends, inputs))
        for tensor in ends:
            graph.output(scope.read(tensor), tensor.dtype, tensor.sizes)
        return scope

    def _written(self, place: int, write: _ListWrite, items: Operand) -> Operand:
        """The list after the last step, from its first value and the items of all steps."""
        add = self.layer.add
        steps = len(self.steps) - 1
        count = self.body.inputs[place].shape[0]
        sources = steps + np.arange(count)
        for step, start in enumerate(self._in_each_step(write.start)):
            sources[np.clip(start[0], 0, count - 1)] = step
        rows = add("Squeeze", items, integers([1]))
        if (sources >= steps).any():
            rows = add("Concat", rows, self.first[place], axis=0)
        return (
            rows if count == steps and (sources == np.arange(steps)).all() else add("Gather", rows, integers(sources))
        )


@translates("WHILE")
def loop(layer: Layer) -> list[Stored]:
    return [*map(Stored, _Loop(layer).results())]
