"""The calibrator's heuristic constants. Those that follow from a format or bound the memory stand beside their use.

Those of `int8` and `auto` were chosen with the SQNR of the nine small models of docs/accuracy.md in view. Small
changes move one model by about 0.3 dB, so judge a new value on all of them. No sweep of a single one is on record.
"""

import numpy as np

# Held-out samples

HELD_OUT_SHARE = 1 / 4
MAX_HELD_OUT = 64
MIN_HELD_OUT_CAP = 4
"""However large the samples are, the bound on memory allows this many."""
UNFITTED_SHARE = 1 / 8
MAX_UNFITTED = 256
"""The result is measured on these. With 64 samples, the SQNR of a channel is uncertain by a dB."""

# Outlier samples

OUTLIER_RATIO = 4.0
"""An outlier's peak is this many times the highest of the other samples."""
OUTLIER_GAP = 10
"""It also exceeds that peak by this many times the distance from the median to it, which a heavy tail does not."""
MAX_OUTLIER_SHARE = 0.02
"""More samples than this are a kind of their own, and belong to the data."""
SMALL_SET_OUTLIERS = 2
SMALL_SET_OUTLIER_SHARE = 1 / 8
"""A small set may still have `SMALL_SET_OUTLIERS`, as long as they are at most this share of it."""

# The tail of a channel, from which headroom follows

KEPT_EXTREMES = 32
"""How many samples' minima and maxima the statistics hold."""
MIN_TAIL_SAMPLES = 6
SAMPLES_PER_TAIL_SAMPLE = 20
"""A tail is fitted to the highest sample in every so many, and to at least `MIN_TAIL_SAMPLES`."""
SINGLE_SAMPLE_TAIL = 1 / 4
"""The tail, as a share of the peak, where one sample is all there is."""
TAIL_SHRINKAGE = 0.7
"""Real tails end sooner than exponential ones."""
MIN_TAIL = 1e-6
"""As a share of the tensor's peak, for a channel whose samples all peak alike."""

# Sensitivity

FINITE_DIFFERENCE_STEP = 2e-3
"""As a share of the tensor's size, for operators whose gradient is measured."""
MAX_ROTATED_OUTPUTS = 64
"""Outputs of up to this many values are probed along their principal axes."""
MEAN_SENSITIVITY_SHARE = 0.1
"""How far a channel's sensitivity is drawn towards the tensor's mean."""
CHANCE_SHARE = 0.5
"""A clipped value that happened not to matter is still charged this share of what a usual one costs."""
CLIPPING_KNOWN_FROM = 1 / 4
"""The share of a tensor's extreme down to which the noise of clipping is known."""
CLIPPING_MEASURED_FROM = 0.24
"""A little lower, so that the bin which holds that point is complete."""
SIGMOID_SIZE = 0.5
"""What noise in the output of a sigmoid is measured against."""

# Ranges

HISTOGRAM_CUTS = np.geomspace(1, 1 / 32, 101)
"""The shares of an extreme at which the histogram methods try to end a range."""
OUTPUT_AWARE_ENDS = np.exp2(np.arange(-63, 65) / 32)
"""The same for the output-aware method, which may also leave headroom: from a quarter to four times."""
DEFAULT_HEADROOM = 1.1
"""Headroom for unseen values costs rounding noise on every sample, so it is held to under 1 dB."""
AT_LIMIT = 0.999
"""A range that ends within this share of where its readers saturate clips nothing that matters."""
POWER_OF_TWO_SLACK = 0.99
"""Lets [-1, 1] be Q0.7, which misses 1 by a step, instead of costing a whole bit."""
SIZE_DEPENDENT_RATIO = 1.35
"""A peak that changes by more at twice the size or above depends on it. That is just under a square root's growth."""

# Kullback-Leibler divergence

KL_BINS = 2048
KL_MAX_CLIPPED = 0.02
"""The scan ends at the range that clips this share of the values."""
KL_SPIKE_RADIUS = 16
KL_SPIKE_RATIO = 2
"""A bin is cut to this many times the median of those within `KL_SPIKE_RADIUS` of it."""
KL_MIN_SPIKE = 1e-4
"""No bin is cut below this share of the values, so that sparse tails stay."""
