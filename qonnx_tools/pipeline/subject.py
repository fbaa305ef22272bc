"""An ONNX file, with what the config says of its inputs and outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import onnx

from qonnx_tools.data import Data, Samples, open_samples
from qonnx_tools.data.inputs import Input, model_inputs
from qonnx_tools.data.python_objects import items_of
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model
from qonnx_tools.graph.dependence import unused_inputs
from qonnx_tools.passes.rules.revisions import FINDS_ALL_UNUSED_INPUTS, REMOVES_EMPTY_VALUES

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Subject:
    proto: onnx.ModelProto
    shapes: Shapes
    """Those that the config states."""
    state: Mapping[str, str]
    cut_at: Sequence[str]
    """The tensors that it ends at, if not at its own outputs."""
    revision: int
    """That of the rewrites, which stored statistics may hold back."""
    folder: Path
    """Where the paths of data start."""

    @property
    def outputs(self) -> list[str]:
        """A model that is cut short still has to compute its next state."""
        return list(dict.fromkeys([*self.cut_at, *self.state.values()])) if self.cut_at else []

    @cached_property
    def unused(self) -> set[str]:
        return unused_inputs(self.proto.graph, self.state, self.outputs, self.revision >= FINDS_ALL_UNUSED_INPUTS)

    @property
    def inputs(self) -> list[Input]:
        """As the file declares them."""
        return model_inputs(self.proto, {}, set(self.state), self.unused)

    def open(
        self, data: Data, role: str, like: Samples | None = None, *, is_trial: bool = False, by_name: bool = False
    ) -> Samples:
        """A trial reads one sample. With `by_name`, only an array that is named after an input feeds it."""
        options: dict[str, object] = {"limit": 1} if is_trial else {}
        if by_name:
            options["keys"] = {each.name: each.name for each in self.inputs if each.needs_data}
        return open_samples(
            data,
            self.proto,
            base=self.folder,
            inputs=self.shapes,
            state=self.state,
            state_outputs=self.state.values(),
            unused=self.unused,
            role=role,
            like=like,
            options=options,
        )

    def tried(self, data: Data, role: str, by_name: bool = False) -> Samples | QonnxError:
        try:
            return self.open(data, role, is_trial=True, by_name=by_name)
        except QonnxError as error:
            return error

    def load(self, shapes: Shapes, kind: type[Model] = Model) -> Model:
        """`shapes` are for the dynamic sizes that the config leaves open."""
        is_thorough = self.revision >= REMOVES_EMPTY_VALUES
        return kind.from_proto(self.proto, {**shapes, **self.shapes}, self.outputs, self.unused, is_thorough)


def with_sample(data: Any, role: str) -> tuple[Data, Data]:
    """The data, and enough of it to be tried several times: an iterator or a reader can be read only once."""
    if hasattr(data, "get_next"):
        data = iter(data.get_next, None)
    if not isinstance(data, Iterator):
        return data, data
    first = list(islice(items_of(data, f"the {role} data"), 1))
    return chain(first, data), first
