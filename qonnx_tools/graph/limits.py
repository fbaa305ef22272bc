"""The largest models that we take. Each limit is far above real use, and is checked before any costly work."""

MAX_NODES = 100_000
MAX_NESTING = 8
"""Of bodies within bodies, and of functions within functions."""
MAX_ELEMENTS = 2**28
"""In one tensor."""
MAX_ACTIVATION = 2**24
"""Elements in a tensor that the C holds in RAM."""
MAX_MODEL_BYTES = 2**31 - 2**26
"""protobuf cannot hold 2 GiB."""
MAX_WEIGHT = 1e25
"""Beyond it, the sums of a layer overflow float32 while it is quantized."""
MAX_ITERATIONS = 2**16
"""Of a counted Loop."""
