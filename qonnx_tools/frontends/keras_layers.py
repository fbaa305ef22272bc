"""Changing how the layers of a user's model behave, for as long as it is traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def replaced(layer: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while, behind the back of Keras, which tracks what is assigned to a layer."""
    own = vars(layer)
    names = {f"_{name}" if f"_{name}" in own else name: value for name, value in attributes.items()}
    saved = {name: own[name] for name in names if name in own}
    own.update(names)
    try:
        yield
    finally:
        for name in names:
            del own[name]
        own.update(saved)


@contextmanager
def whole_tracebacks(keras: Any) -> Iterator[None]:
    """Keras 3 takes its own frames out of them, and those tell which layer has failed."""
    was_filtering = keras and keras.config.is_traceback_filtering_enabled()
    if was_filtering:
        keras.config.disable_traceback_filtering()
    try:
        yield
    finally:
        if was_filtering:
            keras.config.enable_traceback_filtering()


@contextmanager
def plain_layer_normalization(model: Any) -> Iterator[None]:
    """Keras 2 would compute it with a batch normalization in training mode, which no later step could recognise."""
    with ExitStack() as stack:
        for layer in model._flatten_layers():
            if "_fused" in vars(layer):
                stack.enter_context(replaced(layer, _fused=False))
        yield
