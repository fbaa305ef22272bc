"""Scores of a model that chooses a class."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from qonnx_tools.data import Samples
from qonnx_tools.errors import QonnxError, some_of
from qonnx_tools.fixedpoint import Array
from qonnx_tools.graph import Model, Node, Value, producer, shape_of
from qonnx_tools.graph.classes import CLASSES_KEY
from qonnx_tools.quality.meaning import is_vector, label_table

MAX_CONFUSION_CLASSES = 100
_CLASSIFIER_ENDINGS = ("Softmax", "LogSoftmax", "ArgMax")
_PASS_THROUGH = ("Cast", "Clip", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")


@dataclass(frozen=True)
class Accuracy:
    top_1: float
    top_k: float | None
    """None unless there are more than k classes."""


@dataclass(frozen=True)
class ClassScores:
    output: str
    agreement: float
    """The share of samples for which both models choose the same class."""
    k: int
    original: Accuracy | None
    quantized: Accuracy | None
    names: list[str]
    confusion: list[list[int]] | None
    """Of the quantized model: a row for each label, a column for each choice. None for very many classes."""


def _last_node(value: Value) -> Node | None:
    """The one that computes the value, behind any that only convert or reshape it, or look up a class's label."""
    node = producer(value)
    while node and (node.op in _PASS_THROUGH or label_table(node) is not None):
        node = producer(node.inputs[0 if node.op in _PASS_THROUGH else 1])
    return node


def _last_operator(value: Value) -> str:
    """Empty for an input."""
    node = _last_node(value)
    return str(node.op) if node else ""


def _class_count(value: Value) -> int:
    """How many classes an output chooses between. A single score chooses between two."""
    node = _last_node(value)
    if node and node.op == "ArgMax":
        return shape_of(node.inputs[0])[int(node.attrs.get("axis", 0))]
    return max(math.prod(shape_of(value)), 2)


def _suits_labels(value: Value, samples: Samples) -> bool:
    labels = samples.labels
    if labels is None or not is_vector(value):
        return False
    count = _class_count(value)
    return bool(labels.min() >= 0 and labels.max() < count and samples.class_count in (None, count))


def _likeliest_first(outputs: Sequence[Value]) -> list[Value]:
    vectors = filter(is_vector, outputs)
    return sorted(vectors, key=lambda value: _last_operator(value) not in _CLASSIFIER_ENDINGS)


def class_output(outputs: Sequence[Value], samples: Samples) -> Value | None:
    """The output that the labels speak of. Without such labels, only a final Softmax or ArgMax shows a classifier."""
    vectors = _likeliest_first(outputs)
    labelled = [value for value in vectors if _suits_labels(value, samples)]
    evident = [value for value in vectors if _last_operator(value) in _CLASSIFIER_ENDINGS]
    return next(iter(labelled + evident), None)


def named_classes(outputs: Sequence[Value], samples: Samples) -> tuple[str, ...]:
    """The data's names, if it has one for each class of an output."""
    names = samples.class_names
    if names and any(_class_count(value) == len(names) for value in outputs if _suits_labels(value, samples)):
        return names
    return ()


def require_suitable_labels(outputs: Sequence[Value], samples: Samples) -> None:
    labels = samples.labels
    if labels is None or any(_suits_labels(value, samples) for value in outputs):
        return
    vectors = _likeliest_first(outputs)
    if samples.class_count and vectors:
        chosen = f'"{vectors[0].name}" chooses between {_class_count(vectors[0])}'
        if not samples.class_names:
            raise QonnxError(
                f"{samples.source}: its one-hot labels have {samples.class_count} classes, but {chosen}. Give a"
                " column for each class of the model, or indices."
            )
        raise QonnxError(
            f"{samples.source}: it has {samples.class_count} classes, {some_of(samples.class_names)}, but {chosen}, so"
            " their numbers are not known. List the model's in its order with `classes:`, or set `labels: false`."
        )
    reach = labels.min() if labels.min() < 0 else labels.max()
    raise QonnxError(
        f"{samples.source}: the labels reach {reach}, but no output of the model is a list of scores with that index."
        " Number the classes from 0 in the order of the output, or list them with `classes:`. For a regression, name"
        " the values with `targets:`. For neither, set `labels: false`."
    )


class Classifier:
    """Collects the choices of the original and the quantized model, batch by batch."""

    def __init__(self, value: Value, samples: Samples, k: int) -> None:
        self.output = value.name
        self._samples = samples
        self._labels = samples.labels if _suits_labels(value, samples) else None
        self._k = k
        self._operator = _last_operator(value)
        self._width = math.prod(shape_of(value))
        self._original_rankings: list[Array] = []
        self._quantized_rankings: list[Array] = []

    @classmethod
    def of(cls, model: Model, outputs: Sequence[str], samples: Samples, k: int) -> Self | None:
        if model.postprocessing is not None and CLASSES_KEY in model.metadata:
            return None  # It chooses among nearest neighbours, behind the outputs that are compared.
        value = class_output([value for value in model.outputs if value.name in outputs], samples)
        return None if value is None else cls(value, samples, k)

    def add(self, original: Array, quantized: Array) -> None:
        """Each has a row of scores for each sample."""
        self._original_rankings.append(self._ranked(original))
        self._quantized_rankings.append(self._ranked(quantized))

    def _ranked(self, scores: Array) -> Array:
        """The best classes of each sample. The first of equal scores wins, as it does in a plain loop in C."""
        if self._width > 1:
            return np.argsort(-scores, axis=1, kind="stable")[:, : self._k].copy()
        if self._operator == "ArgMax":
            return scores.astype(np.int64)
        threshold = 0.5 if self._operator in ("Sigmoid", "HardSigmoid") else 0
        return (scores > threshold).astype(np.int64)

    def scores(self) -> ClassScores:
        original = np.concatenate(self._original_rankings)
        quantized = np.concatenate(self._quantized_rankings)
        agreement = float(np.mean(original[:, 0] == quantized[:, 0]))
        scores = ClassScores(self.output, agreement, self._k, original=None, quantized=None, names=[], confusion=None)
        labels = self._labels
        if labels is None:
            return scores
        scores = replace(scores, original=self._accuracy(original, labels), quantized=self._accuracy(quantized, labels))
        count = max(self._width, int(labels.max()) + 1, int(quantized.max()) + 1)
        if count > MAX_CONFUSION_CLASSES:
            return scores
        return replace(scores, names=self._class_names(count), confusion=_confusion(labels, quantized[:, 0], count))

    def _class_names(self, count: int) -> list[str]:
        """A class that the data does not name goes by its number."""
        named = self._samples.class_names[:count]
        return [*named, *map(str, range(len(named), count))]

    def _accuracy(self, ranked: Array, labels: Array) -> Accuracy:
        hits = ranked == labels[:, None]
        top_k = float(hits.any(axis=1).mean()) if self._width > self._k else None
        return Accuracy(top_1=float(hits[:, 0].mean()), top_k=top_k)


def _confusion(labels: Array, choices: Array, count: int) -> list[list[int]]:
    pairs = Counter(zip(labels.tolist(), choices.tolist(), strict=True))
    return [[pairs[label, choice] for choice in range(count)] for label in range(count)]
