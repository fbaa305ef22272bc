"""Users' operators, registered for the length of one test."""

from contextlib import contextmanager

import numpy as np

from qonnx_tools.graph.custom import CUSTOM_OPERATORS
from qonnx_tools.ops import Function, register
from qonnx_tools.ops.registry import operators


class Ripple(Function):
    domain = "com.example"
    types = ("Ripple",)

    def compute(self, inputs, attributes):
        return [inputs[0] + np.sin(attributes["frequency"] * inputs[0])]


def ripple(b, x):
    return b.Ripple(x, domain="com.example", frequency=2.0)


@contextmanager
def registered(*families):
    known = operators()
    before = {key: list(found) for key, found in known.items()}
    computed = dict(CUSTOM_OPERATORS)
    try:
        for family in families:
            register(family)
        yield
    finally:
        for table, content in ((known, before), (CUSTOM_OPERATORS, computed)):
            table.clear()
            table.update(content)
