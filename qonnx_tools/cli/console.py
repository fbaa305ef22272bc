"""Running one command: answers go to standard output, and warnings and errors to standard error."""

import gc
import io
import json
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import NoReturn

from qonnx_tools.cli.answer import Answer, Status
from qonnx_tools.cli.arguments import make_parser
from qonnx_tools.errors import QonnxError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # A build system ends its jobs this way, and the output folder is put back as for Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imports and graphs are many long-lived objects, which the default threshold would search again and again.
    gc.set_threshold(100_000)
    sys.exit(execute(arguments))


def execute(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    options = make_parser().parse_args(arguments)
    try:
        return _answer(options)
    except KeyboardInterrupt:
        return _fail(options, "interrupted.", Status.INTERRUPTED)
    except MemoryError:
        return _fail(options, "out of memory. Try a smaller input shape, or fewer samples with `limit:`.")
    except OSError as error:
        if error.filename:
            return _fail(options, f"{error.filename}: {error.strerror}.")
        return _fail(options, f"{error}.")
    except QonnxError as error:
        from qonnx_tools.verify import MissingToolError

        status = Status.MISSING_TOOL if isinstance(error, MissingToolError) else Status.FAILED
        return _fail(options, str(error), status)


def _answer(options: Namespace) -> Status:
    # Imported only now, so that --help and wrong arguments need not wait for numpy and onnx.
    from qonnx_tools.cli import commands
    from qonnx_tools.report.report import to_json

    # What a plugin or a framework prints must not get into the JSON.
    with redirect_stdout(sys.stderr):
        answer: Answer = getattr(commands, options.command)(options)
    for warning in answer.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)
    output = to_json(answer.data) if options.json else printable(answer.text)
    with suppress(BrokenPipeError):
        print(output, flush=True)
    return answer.status


def _fail(options: Namespace, message: str, status: Status = Status.FAILED) -> Status:
    print(printable(f"error: {message}"), file=sys.stderr)
    if options.json:
        print(json.dumps({"error": message}))
    return status


def printable(text: str) -> str:
    """Escapes control characters, so that names from a user's files cannot steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in text)
