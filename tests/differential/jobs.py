"""Random models that end as real jobs do, and what their C gives on fresh data, worked out in plain numpy."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx

import qonnx_tools
from qonnx_tools.graph import Session
from qonnx_tools.report import text
from qonnx_tools.verify.hosted import hosted
from tests.builder import Builder
from tests.projects import write_project

CALIBRATION_SAMPLES = 2048
FRESH_SAMPLES = 2048
KINDS = ("units", "offset", "heads", "state")


@dataclass
class Job:
    model: onnx.ModelProto
    """Takes `x`. Axis 1 of its first output counts quantities."""
    state: dict = field(default_factory=dict)

    def frames(self, count, seed):
        """Bounded, as a sensor's readings are. For a model with state they drift slowly."""
        random = np.random.default_rng(seed)
        shape = [size.dim_value for size in self.model.graph.input[0].type.tensor_type.shape.dim[1:]]
        values = random.uniform(-1, 1, (count, *shape))
        if self.state:
            phases = np.arange(count)[:, None] / np.geomspace(9, 31, shape[0]) + random.uniform(0, 6, shape)
            values = 0.3 * values + 0.7 * np.sin(phases)
        return values.astype(np.float32)


def trunk(b):
    """Returns a vector of features, and its length."""
    width = int(b.random.choice([12, 16, 24]))
    if b.random.random() < 0.5:
        x = b.Gemm(b.input(1, 10, name="x"), b.weights(width, 10), b.weights(width) / 4, transB=1)
        return b.node(str(b.random.choice(["Relu", "Tanh"])), x), width
    x = b.Relu(b.Conv(b.input(1, 3, 8, name="x"), b.weights(width // 4, 3, 5), b.weights(width // 4) / 4))
    return b.Flatten(x), width


def random_job(seed):
    b = Builder(seed)
    kind = KINDS[seed % len(KINDS)]
    if kind == "state":
        return leaky_integrator(b)
    features, width = trunk(b)
    count = int(b.random.integers(2, 6))

    def head():
        return b.Gemm(features, b.weights(count, width), transB=1)

    units = (10 ** b.random.uniform(-2, 3, count)).astype(np.float32)
    if kind == "units":
        return Job(b.model(b.Mul(head(), units)))
    if kind == "offset":
        return Job(b.model(b.Add(b.Mul(head(), units), units * np.float32(10 ** b.random.uniform(1, 3)))))
    return Job(b.model(b.Concat(b.Mul(head(), float(units.max() * 100)), b.Sigmoid(head()), axis=1)))


def leaky_integrator(b):
    x = b.input(1, 4, name="x")
    h = b.input(1, 6, name="h")
    leak = (10 ** b.random.uniform(-2.5, -1, 6)).astype(np.float32)
    kept = b.Add(b.Mul(h, 1 - leak), b.Gemm(x, b.weights(6, 4) * leak[:, None], transB=1))
    return Job(b.model(b.Gemm(kept, b.weights(3, 6), transB=1), kept), {"h": kept})


def in_float(job, frames):
    session = Session(job.model)
    state = {name: np.zeros((1, 6), np.float32) for name in job.state}
    rows = []
    for frame in frames:
        outputs = session.run({"x": frame[None], **state})
        state = {name: outputs[source] for name, source in job.state.items()}
        rows.append(outputs[session.outputs[0]][0])
    return np.array(rows, np.float64)


def in_c(qdq, frames):
    generated = qonnx_tools.compile(qdq, self_check=False).generated
    with hosted(generated, len(frames)) as model:
        (rows,) = model.predict({"x": frames}, resets=np.arange(len(frames)) == 0).values()
    return rows


def lowest_sqnr(wanted, got):
    """Of each column less its mean, and of the median sample."""
    noise = np.square(got - wanted) + 1e-30
    columns = wanted.var(0) / noise.mean(0)
    samples = np.square(wanted).sum(1) / noise.sum(1)
    return 10 * np.log10(min(columns.min(), np.median(samples)))


def printed_and_real(seed, folder, **keys):
    """The SQNR in the summary of a run, and the one that its C has on fresh data."""
    job = random_job(seed)
    config = write_project(folder, job.model, state=job.state, self_check=True, **keys)
    np.savez(folder / "calibration.npz", x=job.frames(CALIBRATION_SAMPLES, seed=1))
    (line,) = (line for line in text.summary(qonnx_tools.convert(config).report) if line.label == "SQNR")
    fresh = job.frames(FRESH_SAMPLES, seed=2)
    real = lowest_sqnr(in_float(job, fresh), in_c(folder / "build/net.qdq.onnx", fresh))
    return float(re.match(r"-?[\d.]+", line.text)[0]), real
