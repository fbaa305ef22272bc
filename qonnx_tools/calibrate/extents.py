"""How far the raw values of each input reach."""

from dataclasses import dataclass
from itertools import islice
from typing import Self

import numpy as np

from qonnx_tools.calibrate.stored import StoredArray
from qonnx_tools.data import Samples

_SAMPLES_READ = 256
"""How many samples an input's extent is measured on."""


@dataclass(frozen=True)
class Extent:
    """The least and the greatest value of each element of an input."""

    low: StoredArray
    high: StoredArray
    is_whole: bool = False
    """Whether all values are whole numbers."""

    @classmethod
    def measure(cls, samples: Samples | None) -> dict[str, Self]:
        found: dict[str, Self] = {}
        for feed in islice(samples or (), _SAMPLES_READ):
            for name, given in feed.items():
                array = given.astype(np.float32)
                old = found.get(name) or cls(array, array, is_whole=True)
                is_whole = old.is_whole and bool((array == np.round(array)).all())
                found[name] = cls(np.minimum(old.low, array), np.maximum(old.high, array), is_whole)
        return found
