"""Keeping the dynamic sizes of a model that is converted for `target: onnx`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx

from qonnx_tools.calibrate.statistics import Statistics
from qonnx_tools.config import Settings
from qonnx_tools.data import Samples
from qonnx_tools.data.inputs import Input, model_inputs
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Model, Session
from qonnx_tools.graph.empty import is_empty
from qonnx_tools.graph.nodes import present
from qonnx_tools.graph.open_sizes import OpenModel, Shapes, input_shapes
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.ops.traits import mixes_axis
from qonnx_tools.passes.base import Context, Pass, run_passes
from qonnx_tools.passes.other_sizes import Resized, agrees, describe_shapes, fixed_at, without_dead_branches
from qonnx_tools.passes.simplify import Simplify
from qonnx_tools.passes.stream import Stream
from qonnx_tools.passes.unify_recurrence import UnifyRecurrence
from qonnx_tools.pipeline.size_check import OTHER_BATCH
from qonnx_tools.pipeline.subject import Subject

_EXAMPLE_SIZES = (64, 224, 512)
"""Tried in turn for the sizes that no data gives."""
_STEPS = (1, 2, 8, 32)
"""A model with strides and skip connections takes only multiples of some such number."""


class _Axis(NamedTuple):
    input: str
    number: int


class _Trial(NamedTuple):
    shapes: Shapes
    model: Model
    """The original, loaded for those shapes alone."""


@dataclass
class DynamicLoader:
    subject: Subject
    samples: Samples | None
    warnings: list[str]
    """It adds to these."""

    def load(self, shapes: Shapes, passes: Sequence[Pass], saved: Sequence[Statistics]) -> Model:
        """With open sizes, unless it has none, or only a batch that the export gives back.

        Rewrites do more at fixed sizes, so they are used where they serve.
        """
        fixed = self.subject.load(shapes) if saved or self.samples else self._load_example(shapes)
        axes = self._dynamic_axes(fixed)
        if not axes or any(isinstance(step, Stream) for step in passes):  # That pass is there to fix them.
            return fixed
        trials = self._trials(fixed, axes)
        has_only_batch = set(axes) <= set(fixed.interface.batch_axes.items())
        if has_only_batch and self._batch_comes_back(fixed, passes, trials):
            return fixed
        model = _need_for_fixed_sizes(passes, saved) or self._open(fixed, trials)
        if isinstance(model, str):
            if not has_only_batch:  # The check of the file reports a batch that is lost.
                self.warnings.append(model)
            return fixed
        self.warnings += _unchecked(fixed, axes, trials)
        model.other_shapes = [trial.shapes for trial in trials]
        model.open_axes = _open_axes(fixed, axes, trials)
        return model

    def _open(self, fixed: Model, trials: list[_Trial]) -> OpenModel | str:
        """Or a warning, if loading has leant on the example."""
        model = self.subject.load(input_shapes(fixed), OpenModel)
        assert isinstance(model, OpenModel)
        for trial in trials:
            if not self._holds(model, trial):
                return _fixed_sizes_warning(f"loading at one size does not hold for {describe_shapes(trial.shapes)}")
        return model

    def _load_example(self, shapes: Shapes) -> Model:
        """For a run that has nothing to take the sizes from."""
        unsized = [each for each in self.subject.inputs if each.name not in {**shapes, **self.subject.shapes}]
        try:
            return self.subject.load(shapes)
        except QonnxError:
            for size in _EXAMPLE_SIZES:
                guessed = {each.name: _with_size(each.sizes, size) for each in unsized if each.sizes}
                with suppress(QonnxError):
                    return self.subject.load(shapes | guessed)
            raise

    def _dynamic_axes(self, fixed: Model) -> list[_Axis]:
        """Of an input whose shape the config states, only the batch is one."""
        found = []
        for value in fixed.inputs:
            declared = fixed.interface.shape(value.name) or [None] * len(value.shape)
            for index, size in enumerate(declared):
                is_batch = fixed.interface.batch_axes.get(value.name) == index
                if not isinstance(size, int) and (is_batch or value.name not in self.subject.shapes):
                    found.append(_Axis(value.name, index))
        return found

    def _trials(self, fixed: Model, axes: list[_Axis]) -> list[_Trial]:
        """For each dynamic size, others that the original takes."""
        example = input_shapes(fixed)
        found: list[_Trial] = []
        tried = set[frozenset[_Axis]]()
        for ways in _groups(fixed, axes):
            for group in ways:
                if group in tried:
                    break
                trials = list(self._vary(example, group))
                if trials:
                    tried.add(group)
                    found += trials
                    break
        return found

    def _vary(self, example: Shapes, group: frozenset[_Axis]) -> Iterator[_Trial]:
        """A size just above the example, which pads and rounds otherwise, a much larger one and a smaller one."""
        size = min(example[axis.input][axis.number] for axis in group)
        if size == 1:
            choices = [[OTHER_BATCH, 2]]
        else:
            near = [size + step for step in _STEPS if step < size]
            choices = [near, [3 * size, 2 * size], [size // 2, *(size - step for step in reversed(_STEPS))]]
        for sizes in choices:
            candidates: Iterable[Shapes] = (_changed(example, group, new, size) for new in sizes if new > 0)
            if sizes and sizes[0] < size:
                candidates = filter(self._leaves_nothing_empty, candidates)
            if trial := next(filter(None, map(self._try, candidates)), None):
                yield trial

    def _leaves_nothing_empty(self, shapes: Shapes) -> bool:
        """An input that is smaller than a window loads for that size alone, but no runtime takes it."""
        try:
            model = self._load_at(shapes, OpenModel)
        except QonnxError:
            return False
        values = (value for _, node in model.walk() for value in present(node.outputs))
        return not model.interface.empty_outputs and not any(map(is_empty, values))

    def _load_at(self, shapes: Shapes, kind: type[Model]) -> Model:
        """Whatever the config says of those inputs."""
        return replace(self.subject, shapes={**self.subject.shapes, **shapes}).load({}, kind)

    def _try(self, shapes: Shapes) -> _Trial | None:
        try:
            model = without_dead_branches(self._load_at(shapes, Model))
            feed = noise_for(model.inputs, seed=0)
            if self.samples:
                feed |= next(iter(Resized(self.samples, shapes)))
            Session(model.to_proto()).run(feed)
        except QonnxError:
            return None
        return _Trial(shapes, model)

    def _batch_comes_back(self, fixed: Model, passes: Sequence[Pass], trials: list[_Trial]) -> bool:
        """Not where samples are mixed, the batch is used as a number, or a rewrite takes it for another axis of 1."""
        model = fixed.copy()
        model.interface.keep_state(self.subject.state)
        context = Context(float_fallback=True, compare_rewrites=False, folder=self.subject.folder)
        restructuring: list[Pass] = [step for step in passes if isinstance(step, Simplify)]
        if any(step.quantizes for step in passes):  # Each of those runs it, if it is not listed.
            restructuring.append(UnifyRecurrence())
        for step in passes:
            if step.is_builtin():
                step.announce(context)
        try:
            run_passes(model, restructuring, context)
            reloaded = OpenModel.from_proto(model.export(mixes_axis), input_shapes(fixed))
        except QonnxError:
            return False
        is_dynamic = reloaded.interface.batch_axes == fixed.interface.batch_axes
        return is_dynamic and all(self._holds(reloaded, trial) for trial in trials)

    def _holds(self, model: OpenModel, trial: _Trial) -> bool:
        try:
            return agrees(trial.model, fixed_at(model, trial.shapes), trial.shapes, self.samples)
        except QonnxError:
            return False


def _need_for_fixed_sizes(passes: Sequence[Pass], saved: Sequence[Statistics]) -> str | None:
    """As a warning."""
    for step in passes:
        if not step.is_builtin() and not step.for_any_size:
            warning = _fixed_sizes_warning(f'the pass "{step.name()}" may rely on them')
            return f"{warning} If it relies on none, give its class `for_any_size = True`."
    if not all(each.open_sizes for each in saved):
        warning = _fixed_sizes_warning("the saved statistics are of the model at one size")
        return f"{warning} To keep them dynamic, gather the statistics with `target: onnx`."
    return None


def _fixed_sizes_warning(cause: str) -> str:
    return f"the dynamic sizes are fixed in the ONNX file, as {cause}. Name them with `inputs:` to confirm that."


def sizes_lost_before_loading(original: onnx.ModelProto, subject: Subject, settings: Settings) -> list[str]:
    """A warning, if the steps that work on a model of fixed sizes have left none of the original's dynamic ones."""

    def has_dynamic_sample(inputs: list[Input]) -> bool:
        return any(None in (each.sizes or ())[1:] for each in inputs if each.needs_data)

    if subject.proto is original or settings.inputs or has_dynamic_sample(subject.inputs):
        return []
    if not has_dynamic_sample(model_inputs(original, {}, set(settings.state))):
        return []
    if settings.start:
        return [_fixed_sizes_warning("`start:` needs that")]
    warning = _fixed_sizes_warning("making the batch 1 needs that")
    return [f"{warning} To keep them dynamic, give data that fills whole batches."]


def _with_size(sizes: Sequence[int | None], size: int) -> tuple[int, ...]:
    """The first axis is taken for the batch."""
    return tuple(known or (size if axis else 1) for axis, known in enumerate(sizes))


def _groups(fixed: Model, axes: list[_Axis]) -> list[list[frozenset[_Axis]]]:
    """For each dynamic size, the sets of axes to change with it, the smallest first.

    Exporters often give unlike names to sizes that must be equal, or in proportion.
    """
    example = input_shapes(fixed)
    named = defaultdict(set)
    for axis in axes:
        declared = fixed.interface.shape(axis.input)
        name = declared[axis.number] if declared else None
        named[axis if name in (None, "?") else name].add(axis)
    found = []
    for group in named.values():
        sizes = {example[axis.input][axis.number] for axis in group}
        equal = frozenset(axis for axis in axes if example[axis.input][axis.number] in sizes)
        long = frozenset(axis for axis in axes if example[axis.input][axis.number] > 1)
        found.append(list(dict.fromkeys([frozenset(group), equal, long if group <= long else equal])))
    return found


def _changed(example: Shapes, group: frozenset[_Axis], new: int, old: int) -> Shapes:
    """Each axis of the group changes in that proportion."""
    return {
        name: tuple(size * new // old if (name, index) in group else size for index, size in enumerate(shape))
        for name, shape in example.items()
    }


def _unchecked(fixed: Model, axes: list[_Axis], trials: list[_Trial]) -> list[str]:
    example = input_shapes(fixed)
    for name, number in axes:
        size = example[name][number]
        if all(trial.shapes[name][number] == size for trial in trials):
            return [
                f'axis {number} of "{name}" stays dynamic, but is checked only at the size {size}: the original runs at'
                " no other that was tried."
            ]
    return []


def _open_axes(fixed: Model, axes: list[_Axis], trials: list[_Trial]) -> dict[str, set[int]]:
    """An output's axis is open if it is declared so, or is seen to change."""
    found = {value.name: {axis.number for axis in axes if axis.input == value.name} for value in fixed.inputs}
    for position, value in enumerate(fixed.outputs):
        declared = fixed.interface.shape(value.name)
        others = [trial.model.outputs[position].shape or [] for trial in trials]
        found[value.name] = {
            axis
            for axis, size in enumerate(value.shape or [])
            if any(list(shape[axis : axis + 1]) != [size] for shape in (declared, *others))
        }
    return found
