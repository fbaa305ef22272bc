"""Small models that plain int8 ruins, each with a function that draws its data."""

import numpy as np

from tests.builder import Builder


def dense(b, x, inputs, outputs, **keys):
    return b.Gemm(x, b.weights(outputs, inputs), b.weights(outputs) / 4, transB=1, **keys)


def normal(*shape):
    return lambda count, seed=0: np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)


def weather():
    """Pressure in pascals, temperature, and humidity as a share."""
    b = Builder()
    y = dense(b, b.Relu(dense(b, b.input(1, 8, name="x"), 8, 24)), 24, 3, name="head")
    return b.model(b.Add(b.Mul(y, [900.0, 8.0, 0.1]), [101300.0, 15.0, 0.5])), normal(8)


def magnitudes():
    """Its values span 50 dB, and their squares twice that."""
    b = Builder()
    real, imaginary = b.Split(b.input(1, 2, 16, name="x"), [1, 1], axis=1, outputs=2)
    power = b.Add(b.Mul(real, real, name="real"), b.Mul(imaginary, imaginary, name="imaginary"), name="power")
    model = b.model(dense(b, b.Flatten(b.Sqrt(power, name="root")), 16, 4))

    def draw(count, seed=0):
        loudness = 10 ** np.random.default_rng(seed + 1).uniform(-1.5, 0, (count, 1, 16))
        return (normal(2, 16)(count, seed) * loudness).astype(np.float32)

    return model, draw


def fall_detector():
    """Every 60th sample is an impact, thirty times as large as the others."""
    b = Builder()
    hidden = b.Relu(b.Gemm(b.input(1, 12, name="x"), b.weights(24, 12), transB=1))
    model = b.model(b.Sigmoid(b.Gemm(hidden, np.full((1, 24), 0.25, np.float32), [-12.0], transB=1)))

    def draw(count, seed=0):
        x = normal(12)(count, seed) / 2
        x[7::60] *= 30
        return x

    return model, draw


def anomaly_score(reduction="ReduceMean", ending=lambda b, score: score):
    """Normal data lies near a plane, which the model projects onto."""
    b = Builder()
    plane = np.linalg.qr(b.random.normal(size=(16, 3)))[0].astype(np.float32)
    x = b.input(1, 16, name="x")
    error = b.Sub(b.Gemm(b.Gemm(x, plane), plane, transB=1), x)
    squares = b.Mul(error, error)
    score = b.Gemm(squares, np.ones((16, 1), np.float32)) if reduction == "Gemm" else b.node(reduction, squares, [1])
    return b.model(
        ending(b, score)
    ), lambda count, seed=0: normal(3)(count, seed) @ plane.T + normal(16)(count, seed + 1) / 20


def integrator():
    b = Builder()
    x = b.input(1, 4, name="x")
    h = b.input(1, 8, name="h")
    kept = b.Add(b.Mul(h, 0.995), b.Gemm(x, b.weights(8, 4) / 200, transB=1), name="sum")
    return b.model(b.Gemm(kept, b.weights(2, 8), transB=1), kept), normal(4), {"h": kept}
