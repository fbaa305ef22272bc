"""ONNX's node test cases, as they stand, through the Python API: right, or refused by name.

Each is converted to float C. If that is refused, it is tried again with its later inputs as `constants`, which is the
way out that the refusal gives. The default recipe and `target: onnx` take longer, so they get one case of each kind.
"""

import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import qonnx_tools
from qonnx_tools.errors import QonnxError
from qonnx_tools.graph import Session
from tests.ops.test_onnx_node_cases import CLAIMED, published_cases
from tests.users import assert_near, normal, parsed, predicted

pytestmark = pytest.mark.filterwarnings("ignore")

OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
CASES_OF_OTHERS = 6
"""For an operator that is only converted by its definition, or not at all. Attention alone has dozens."""
RANDOM = re.compile("bernoulli|training_dropout")
"""They draw random numbers, which `target: onnx` leaves to the runtime."""
BEYOND_FLOAT32 = ("test_log1p_near_negative_one_float64", "test_ai_onnx_ml_tree_ensemble_single_tree")
"""As a float32, in which every model is computed, an input of the first is -1, and one of the second passes a split."""


def as_value(given):
    if isinstance(given, list):
        return [as_value(item) for item in given]
    return numpy_helper.to_array(given) if isinstance(given, TensorProto) else np.asarray(given)


class Trial:
    def __init__(self, case):
        self.name = case.name
        self.model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for node in self.model.graph.node:
            node.name = "subject"
        inputs, outputs = case.data_sets[0]
        self.feed = {value.name: as_value(given) for value, given in zip(self.model.graph.input, inputs, strict=True)}
        self.wanted = [item for value in map(as_value, outputs) for item in (value if type(value) is list else [value])]

    @property
    def kind(self):
        """The number of outputs, and the types of the first input and output."""
        graph = self.model.graph
        ends = (*graph.input[:1], *graph.output[:1])
        return len(graph.output), *(value.type.tensor_type.elem_type for value in ends)

    def converts(self, run, tolerance):
        """False if it is refused, both as it stands and with constants."""
        later = dict(list(self.feed.items())[1:])
        for constants in ({}, later) if later else ({},):
            feed = {name: x for name, x in self.feed.items() if name not in constants and type(x) is not list}
            try:
                got = run(self.model, feed, constants)
            except QonnxError as error:
                self._assert_named(error)
                continue
            for wanted, own in zip(self.wanted, got, strict=True):
                self._assert_right(wanted, own, tolerance)
            return True
        return False

    def _assert_named(self, error):
        ports = [value.name for value in (*self.model.graph.input, *self.model.graph.output)]
        inner = '"\\w+__\\d+" is infinite'  # A value in the definition of a newer operator.
        named = "|".join(["subject", inner, *(f'"{re.escape(name)}"' for name in ports)])
        assert re.search(named, str(error)) or not self.feed, f"{self.name}: {error}"

    def _assert_right(self, wanted, got, tolerance):
        assert got.size == wanted.size, self.name
        if wanted.dtype.hasobject:
            np.testing.assert_array_equal(got, wanted, self.name)
        elif self.name not in BEYOND_FLOAT32 and not RANDOM.search(self.name):
            if wanted.dtype.name in ("float16", "bfloat16"):
                tolerance = max(tolerance, 1e-2)
            wanted = wanted.astype(np.float64).ravel()
            allowed = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0) + 1e-6
            np.testing.assert_allclose(got.astype(np.float64).ravel(), wanted, 0, allowed, err_msg=self.name)


def as_samples(feed):
    return {name: np.stack([array, array]) for name, array in feed.items()}


def through_c(written, feed):
    compiled = qonnx_tools.compile(written, self_check=False)
    ports = compiled.program.outputs
    got = compiled.predict({name: x[None].astype(np.float64) for name, x in feed.items() if not x.dtype.hasobject})
    results = []
    for port in ports[: len(ports) - len({port.length.output for port in ports if port.length})]:
        values = got[port.name].reshape(port.tensor.shape)
        if port.length:
            values = values.take(range(int(got[ports[port.length.output].name].item())), port.length.axis)
        results.append(values)
    return results[: len(results) - (compiled.program.truncation_output is not None)]


def in_float(model, feed, constants):
    keys = {"inputs": {name: x.shape for name, x in feed.items()}, "constants": constants}
    try:
        written = qonnx_tools.quantize(model, passes="float", **keys)
    except QonnxError as error:
        if "set `passes: auto`" not in str(error):
            raise
        written = qonnx_tools.quantize(model, passes="auto", **keys)
    return through_c(written, feed)


def by_default(model, feed, constants):
    return through_c(qonnx_tools.quantize(model, as_samples(feed) or None, constants=constants), feed)


def for_runtimes(model, feed, constants):
    session = Session(qonnx_tools.quantize(model, as_samples(feed) or None, constants=constants, target="onnx"))
    got = session.run(feed)
    return [item for name in session.outputs for item in (got[name] if type(got[name]) is list else [got[name]])]


@pytest.mark.parametrize("op", OPERATORS)
def test_each_case_is_right_or_refused_by_name(op):
    trials = [Trial(case) for case in published_cases() if case.model.graph.node[0].op_type == op]
    if op not in CLAIMED:
        trials = trials[:CASES_OF_OTHERS]
    converted = [trial for trial in trials if trial.converts(in_float, 2e-3)]
    assert converted or op not in CLAIMED
    firsts = {trial.kind if op in CLAIMED else op: trial for trial in reversed(trials)}
    for trial in firsts.values():
        trial.converts(by_default, 0.08)
        trial.converts(for_runtimes, 0.08)


def test_a_constant_output_beside_a_computed_one():
    model = parsed("net (float[1,4] x) => (float[1,4] y, float[3] c) { y = Tanh(x) c = Neg(w) }", w=normal(3))
    got = predicted(qonnx_tools.quantize(model, normal(16, 4)), {"x": normal(2, 4)})
    assert_near(np.tanh(normal(2, 4)), got["y"])
    assert_near(-normal(3), got["c"][0])
