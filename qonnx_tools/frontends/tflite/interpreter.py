"""A script that runs a file in LiteRT's own kernels, and keeps every tensor of each call.

It is a process of its own, because a kernel may abort on a file that TensorFlow Lite Micro runs.
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np


def run(model: Path, folder: Path) -> None:
    """Reads `inputs_N.npz`, and writes `tensors_N.npz` with the tensors' indices as names."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=model.read_bytes(),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    interpreter.allocate_tensors()
    wanted = np.load(folder / "wanted.npy").tolist()
    for call, path in enumerate(sorted(folder.glob("inputs_*.npz"))):
        for tensor, array in zip(interpreter.get_input_details(), np.load(path).values(), strict=True):
            interpreter.set_tensor(tensor["index"], array)
        interpreter.invoke()
        tensors = {}
        for index in wanted:
            with suppress(ValueError):  # It has no elements.
                tensors[str(index)] = interpreter.get_tensor(index)
        np.savez(folder / f"tensors_{call}.npz", **tensors)


if __name__ == "__main__":
    run(*map(Path, sys.argv[1:]))
