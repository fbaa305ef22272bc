"""Taking samples a batch at a time, in memory that does not grow with their number."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from qonnx_tools.data import Feed
from qonnx_tools.graph import Node
from qonnx_tools.graph.runner import Batch
from qonnx_tools.ops.scan import ScanForm


def loop_steps(node: Node) -> int:
    return ScanForm(node).steps if node.op == "Scan" else 1


def in_batches(feeds: Iterable[Feed], size: int) -> Iterator[Batch]:
    stream = iter(feeds)
    while chunk := list(islice(stream, size)):
        yield {name: np.stack([feed[name] for feed in chunk]) for name in chunk[0]}


def sample_count(batch: Batch) -> int:
    return max(map(len, batch.values()))
