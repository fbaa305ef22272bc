"""Refitting a layer's weights to its quantized inputs, by cross-validated ridge regression."""

from dataclasses import replace

import numpy as np

from qonnx_tools.calibrate.statistics import TINY
from qonnx_tools.fixedpoint import Array
from qonnx_tools.quantizer import tuning
from qonnx_tools.quantizer.hessian import Hessian

_TINY_SQUARE = 1e-300


def refit(weights: Array, first: Hessian, second: Hessian) -> Array:
    """The weights that undo most of the error in the inputs."""
    change = weights * _shrinkage(weights, first, second)[..., None]
    remaining = [
        replace(half, error_correlation=half.error_correlation - half.matrix @ change.mT) for half in (first, second)
    ]
    return np.asarray(weights + change + _ridge_change(*remaining))


def _shrinkage(weights: Array, first: Hessian, second: Hessian) -> Array:
    """By what share each output is too small. Clipping and ridges shrink a signal a little in every layer.

    That is one figure a channel, so little data shows it. It is trusted as far as the two halves agree on it.
    """
    # Each list has an entry for each half.
    powers = [((weights @ half.matrix) * weights).sum(2) for half in (first, second)]
    shortfalls = [(weights * half.error_correlation.mT).sum(2) for half in (first, second)]
    halves = list(zip(shortfalls, powers, strict=True))

    of_layer = [shortfall.sum() / (power.sum() + TINY) for shortfall, power in halves]
    shared = _agreement(*map(np.asarray, of_layer)) * np.mean(of_layer)

    amplitude = np.sqrt(powers[0] + powers[1] + tuning.QUIET_CHANNEL_SHARE * np.mean(powers) + TINY)
    of_channels = [(shortfall - shared * power) / amplitude for shortfall, power in halves]
    return np.asarray(shared + _agreement(*of_channels) * (of_channels[0] + of_channels[1]) / amplitude)


def _agreement(first: Array, second: Array) -> float:
    """The share of the mean of two estimates that is not chance."""
    return max(float(4 * (first * second).sum() / (((first + second) ** 2).sum() + _TINY_SQUARE)), 0)


def _ridge_change(first: Hessian, second: Hessian) -> Array:
    """Each half of the data picks the ridge for the other."""
    both = first + second
    losses = np.zeros((len(tuning.RIDGES), len(both.matrix)))
    for training, validation in ((first, second), (second, first)):
        # In the basis of the eigenvectors, solving for one more ridge is a division.
        eigenvalues, basis = np.linalg.eigh(training.matrix)
        correlation = basis.mT @ training.error_correlation
        validation_correlation = basis.mT @ validation.error_correlation
        validation_matrix = basis.mT @ validation.matrix @ basis
        for loss, ridge in zip(losses, tuning.RIDGES, strict=True):
            change = correlation / (np.maximum(eigenvalues, 0)[..., None] + ridge * both.damping_unit)
            loss += (change * (validation_matrix @ change - 2 * validation_correlation)).sum((1, 2))
    ridges = tuning.RIDGE_CAUTION * np.array(tuning.RIDGES)[losses.argmin(0)][:, None, None]
    return np.asarray(np.linalg.solve(both.damped(ridges), both.error_correlation).mT)
