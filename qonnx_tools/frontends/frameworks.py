"""Calling optional, noisy frameworks."""

import importlib.util
import io
import logging
import os
import re
import sys
import textwrap
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import MappingProxyType

from qonnx_tools.errors import QonnxError

Layers = Mapping[int, str]
"""The name of each layer of a model, by the id of its object."""
NO_LAYERS: Layers = MappingProxyType({})

EXPORT_FAILURE = "cannot be exported to ONNX"
REPLACE_LAYER = "Replace the layer at fault, or compute it outside the model."

_STDERR = 2
_DECORATION = re.compile(
    r"\x1b\[[\d;]*m|(?s:^in user code:.*?\n +\w+Error: )|Exception encountered when calling .*|Graph execution error:"
    r"|(?s:Detected at node .*?\nNode: .*?\n)|\{\{.*?\}\} ?|\[\[.*?node.*?\]\]|\[Op:\w+\].*"
)
_QUOTED_CHARACTERS = 240
"""Of a framework's message, which may hold a whole graph."""


def require(place: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise QonnxError(
            f"{place}: converting it needs {' and '.join(missing)}. "
            f'In your checkout of qonnx-tools, run: pip install ".[{extra}]"'
        )


@contextmanager
def explained(place: str, failure: str, remedy: str, layers: Layers = NO_LAYERS) -> Iterator[None]:
    """Turn whatever a framework raises into one error, which names the innermost of the layers that was running."""
    try:
        yield
    except QonnxError:
        raise
    except Exception as error:
        layer = _running_layer(error, layers)
        where = f' at the layer "{layer}"' if layer else ""
        raise QonnxError(f"{place}: {failure}{where}: {_gist(causes(error)[-1])}. {remedy}") from error


def causes(error: BaseException) -> list[BaseException]:
    """The error, what it was raised from, and so on."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def _running_layer(error: BaseException, layers: Layers) -> str | None:
    frames = [frame for cause in causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__)]
    running = [layers[id(frame.f_locals["self"])] for frame in frames if id(frame.f_locals.get("self")) in layers]
    if running:
        return running[-1]
    # Keras 2 hides its frames, and TensorFlow runs graphs without any.
    named = re.findall(r"""when calling layer ['"]([^'"]+)|(?:\{\{node|at node) ([\w./-]+)""", str(error))
    return "".join(named[-1]) if named else None


def _gist(error: BaseException) -> str:
    """The first paragraph that says what is wrong, without the colours, tracebacks and tags round it."""
    text = _DECORATION.sub("", str(error)).strip()
    text = " ".join(text.partition("\n\n")[0].split()) or type(error).__name__
    return textwrap.shorten(text, _QUOTED_CHARACTERS, placeholder=" [...]").rstrip(".:")


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the frameworks. TensorFlow's C++ writes to the file descriptor, whatever its log level."""
    sys.stderr.flush()
    disabled = logging.root.manager.disable
    saved = os.dup(_STDERR)
    logging.disable()
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), _STDERR)
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, _STDERR)
        os.close(saved)
        logging.disable(disabled)
