"""Comparing a rewritten model with its original in onnxruntime."""

from functools import cached_property
from itertools import islice

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Session, Value, constant_of, producer
from qonnx_tools.graph.nodes import walk
from qonnx_tools.graph.runtime import noise_for
from qonnx_tools.ops import traits
from qonnx_tools.ops.description import OutputKind
from qonnx_tools.quality.meaning import Choice, meanings_of

Arrays = dict[str, Array]

_TOLERANCE = 2e-5
"""Of an output's largest value. Anything more must be explained by the model's own sensitivity to rounding."""
_PERTURBATION = 2.0**-21
"""A few float32 roundings."""
_PERTURBED_COPIES = 3
_MARGIN = 8
"""How many times the effect of perturbing every weight a rewrite may have."""
_FEEDS = 3
_REAL_FEEDS = 2
"""At most so many of those are calibration samples, and the others noise."""
_RETRY_FEEDS = 12
"""For a model with thresholds that fails on the first few. Half of them may be real."""
_SIGMOID_ERROR = 2.0**-22
"""onnxruntime's sigmoid is rounded as if it were near a half, however small it is."""
_LEAST_PROBABILITY = 1e-30


class Reference:
    """A model as it is now. It runs only once there is something to compare, and then serves any number of passes."""

    def __init__(self, model: Model, samples: Samples | None) -> None:
        self._model = model.copy()
        self._samples = samples
        # A confident Softmax hides all but its largest input.
        self._as_logarithms = {value.name for value in model.outputs if _is_distribution(value)}

    def confirm(self, model: Model, culprit: str) -> None:
        """Raises unless the model gives the same outputs, to float rounding."""
        wanted = self._outputs
        try:
            session = Session(model.to_proto())
            got = self._run(session, self._feeds)
        except QonnxError as error:
            raise QonnxError(f'the pass "{culprit}" broke the model. Leave that pass out. {error}') from error
        if session.outputs != list(wanted[0]):
            raise QonnxError(
                f'the pass "{culprit}" changed the names or the order of the outputs. Leave that pass out.'
            )
        faults = self._faults(self._feeds, wanted, got)
        if faults and any(map(traits.is_discontinuous, walk(self._model.graph))):
            # Rounding may tip a value over a threshold in the odd sample, but not in a third of them.
            feeds = self._make_feeds(_RETRY_FEEDS, most_real=_RETRY_FEEDS // 2)
            wanted = self._run(Session(self._model.to_proto()), feeds)
            faults = self._faults(feeds, wanted, self._run(session, feeds))
            if len(faults) < len(feeds) / 3:
                return
        if faults:
            raise QonnxError(f'the pass "{culprit}" changed {faults[0]}. Leave that pass out.')

    @cached_property
    def _feeds(self) -> list[Arrays]:
        return self._make_feeds(_FEEDS, most_real=_REAL_FEEDS)

    @cached_property
    def _outputs(self) -> list[Arrays]:
        return self._run(Session(self._model.to_proto()), self._feeds)

    def _make_feeds(self, count: int, most_real: int) -> list[Arrays]:
        """Real samples reach what the model was made for, and noise reaches the rest."""
        feeds = [noise_for(self._model.inputs, seed) for seed in range(count)]
        for feed, sample in zip(feeds, islice(self._samples or (), most_real), strict=False):
            feed.update(sample)
        return feeds

    def _run(self, session: Session, feeds: list[Arrays]) -> list[Arrays]:
        results = [{name: np.asarray(array, np.float64) for name, array in session.run(feed).items()} for feed in feeds]
        for result in results:
            for name in self._as_logarithms & set(result):
                # Less 1, so that a probability near 1 does not make the relative tolerance vanish.
                result[name] = np.log(np.maximum(result[name], _LEAST_PROBABILITY)) - 1
        return results

    def _faults(self, feeds: list[Arrays], wanted: list[Arrays], got: list[Arrays]) -> list[str]:
        """One for each sample that differs."""
        allowed = {name: _TOLERANCE * max(_largest(result[name]) for result in wanted) for name in wanted[0]}
        if not _excesses(wanted, got, [allowed] * len(feeds)):
            return []
        for meaning in meanings_of(self._model):
            if meaning.choice is Choice.THRESHOLD:
                allowed[meaning.output] = max(allowed[meaning.output], _SIGMOID_ERROR)
        limits = [dict(allowed) for _ in feeds]
        for seed in range(_PERTURBED_COPIES):
            perturbed = self._run(
                Session(_perturbed(self._model, seed).to_proto()), [_nudged(feed, seed) for feed in feeds]
            )
            for limit, old, new in zip(limits, wanted, perturbed, strict=True):
                for name in limit:
                    limit[name] = max(limit[name], _MARGIN * _distance(old[name], new[name]))
        return _excesses(wanted, got, limits)


def _is_distribution(value: Value) -> bool:
    source = producer(value)
    return source is not None and traits.output_kind(source) is OutputKind.DISTRIBUTION


def _largest(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _distance(wanted: Array, got: Array) -> float:
    """Where the original is undefined, anything will do."""
    if wanted.shape != got.shape:
        return np.inf
    defined = np.isfinite(wanted)
    return float(np.nan_to_num(np.abs(got[defined] - wanted[defined]), nan=np.inf, posinf=np.inf).max(initial=0))


def _excesses(wanted: list[Arrays], got: list[Arrays], limits: list[dict[str, float]]) -> list[str]:
    found = []
    for old, new, limit in zip(wanted, got, limits, strict=True):
        for name in old:
            distance = _distance(old[name], new[name])
            if distance <= limit[name]:
                continue
            if old[name].shape != new[name].shape:
                found.append(f'the output "{name}" in shape')
            else:
                found.append(f'the output "{name}" by {distance:.3g}, where rounding explains {limit[name]:.3g}')
            break
    return found


def _perturbed(model: Model, seed: int) -> Model:
    """The model with its arithmetic constants rounded another way."""
    twin = model.copy()
    random = np.random.default_rng(seed)
    for node in walk(twin.graph):
        if not traits.has_coefficients(node):
            continue
        for index, value in enumerate(node.inputs):
            array = constant_of(value)
            if array is not None and array.dtype == np.float32:
                node.inputs[index] = twin.constant(_rounded_otherwise(array, random), value.name)
    return twin


def _nudged(feed: Arrays, seed: int) -> Arrays:
    """Large inputs that the model subtracts from each other show its rounding, which no constant does."""
    random = np.random.default_rng(seed)
    floats = {name: array for name, array in feed.items() if array.dtype == np.float32}
    return feed | {name: _rounded_otherwise(array, random) for name, array in floats.items()}


def _rounded_otherwise(array: Array, random: np.random.Generator) -> Array:
    factors = 1 + _PERTURBATION * random.choice(np.array([-1, 1], np.float32), array.shape)
    return np.asarray(array * factors, np.float32)
