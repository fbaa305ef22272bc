"""Calling optional, noisy frameworks."""

import importlib.util
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from qonnx_tools.errors import QonnxError

_STDERR = 2
_QUOTED_CHARACTERS = 400
"""Of a framework's message, which may hold a whole graph."""


def require(place: str, extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise QonnxError(
            f"{place}: converting it needs {' and '.join(missing)}. "
            f'In your checkout of qonnx-tools, run: pip install ".[{extra}]"'
        )


@contextmanager
def explained(place: str, failure: str, remedy: str) -> Iterator[None]:
    """Turn whatever a framework raises into one error."""
    try:
        yield
    except QonnxError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        # Keras colours its messages, and TensorFlow starts them with a traceback.
        plain = re.sub(r"(?s)\x1b\[[\d;]*m|^in user code:.*?\n +\w+Error: ", "", str(cause))
        text = " ".join(plain.split()) or type(cause).__name__
        raise QonnxError(f"{place}: {failure}: {text[:_QUOTED_CHARACTERS].rstrip('.')}. {remedy}") from error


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
