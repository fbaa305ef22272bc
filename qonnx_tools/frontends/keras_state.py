"""Stateful Keras layers, whose state the exporters drop or raise on."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from qonnx_tools.frontends.keras_layers import replaced


class StatefulLayers:
    """The recurrent layers of a model that have `stateful=True`, at any depth."""

    def __init__(self, model: Any) -> None:
        import tensorflow as tf

        layers = [layer for layer in model._flatten_layers() if hasattr(layer, "cell") and layer.stateful]
        self._layers = [(layer, tf.nest.flatten(layer.states)) for layer in layers]
        self.variables = [variable for _, variables in self._layers for variable in variables]
        self.names = [f"{layer.name}_state{index}" for layer, held in self._layers for index in range(len(held))]

    def clear(self) -> None:
        for variable in self.variables:
            variable.assign(np.zeros_like(variable.numpy()))

    @contextmanager
    def explicit(self, tensors: Sequence[Any]) -> Iterator[list[Any]]:
        """Make the layers read their state from the list given out, and write it there, instead of their variables."""
        state = list(tensors)
        start = 0
        with ExitStack() as stack:
            for layer, variables in self._layers:
                own = slice(start, start + len(variables))
                start = own.stop
                # Keras 2 keeps the training batch size in the input spec.
                stack.enter_context(replaced(layer, input_spec=None, call=_call_with_state(layer, state, own)))
            yield state


def _call_with_state(layer: Any, state: list[Any], own: slice) -> Any:
    import tensorflow as tf

    original = layer.call

    def call(sequences: Any, **options: Any) -> Any:
        if options.get("initial_state") is None:
            options["initial_state"] = tf.nest.pack_sequence_as(list(layer.states), state[own])
        with replaced(layer, stateful=False, return_state=True):
            output, *after = original(sequences, **options)
        state[own] = tf.nest.flatten(after)
        return [output, *after] if layer.return_state else output

    return call
