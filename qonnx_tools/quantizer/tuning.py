"""The quantizer's heuristic constants. Those that follow from a format or bound the memory stand beside their use.

Those of the default recipe were chosen with the SQNR of the nine small models of docs/accuracy.md in view. Small
changes move one model by about 0.3 dB, so judge a new value on all of them. No sweep of a single one is on record.
"""

# Encodings

MAX_NARROW_BITS = 12
"""Wider activations can spare a bit: by default they are symmetric, and they get min/max ranges with headroom."""
SIMILAR_RANGES = 2.0
"""The inputs of a merge share an encoding if that widens none by more than this factor, which costs one bit."""
INNER_HEADROOM_NOISE = 0.05
"""The share of the noise that headroom for unseen values may add, over all inner tensors."""
OUTER_HEADROOM_NOISE = 0.02
"""The same for each input and output. They get no other headroom, being often the noisiest tensors."""
COARSE_INPUT_LEVELS = 32
"""An input with fewer levels gets several codes to each of its steps."""
STEP_SLACK = 1.001
"""Lets a scale that is a rounding error above an input's step count as that step."""

# Saturating readers

SATURATION_MARGIN = 2
"""Readers are examined out to this many times the values seen."""
SATURATION_POINTS = 2049
SATURATION_GUARD_BITS = 2
"""A function has saturated where it changes by less than a step of its output with this many more bits."""
UNEVEN_MASK_MARGIN = 5
"""A tensor with more than two levels is a mask if it goes this many times lower than one must. Less fits 16 bits."""
MASK_DEPTH = 16.0
"""A score this far below all others has a probability of about 1e-7, less than a step of 16 bits."""

# Cross-layer equalization and centring

SENSITIVITY_SAMPLES = 64
"""How many samples the sensitivity of each channel is measured on."""
EQUALIZATION_ITERATIONS = 8
EQUALIZATION_NORM = 6
"""The norm that stands in for a tensor's extreme. The lower it is, the more headroom minor channels get."""
MAX_EQUALIZATION_FACTOR = 2.0**16
NEGLIGIBLE_NOISE = 0.05
"""A channel is not enlarged once its noise is this share of an average one's. So dead channels stay dead."""
POTENTIAL_SHARE = 0.1
"""Values that were zero count this much: they may not always be, and the weights that read them are rounded too."""
ENOUGH_SAMPLES = 72
"""With fewer, channels are equalized less. One that a handful of samples leaves quiet would be enlarged and then
clip, which held-out samples of the same kind cannot show."""
POSITION_EXPONENT = 1 / 4
"""The positions within a sample are far from independent: n of them count as n**POSITION_EXPONENT samples."""
HEADROOM_TAILS = 4
"""After rescaling, a min/max range is advised to hold this many tail lengths beyond each channel's peak."""
CENTRING_EXTREMES = 4
"""The middle of a channel lies between the means of this many of its lowest and highest samples."""
UNEVEN_INPUT_SHARE = 1 / 6
"""An input is rescaled in float if its median channel covers less than this share of its range."""

# Weight scales

SILENT_SWING = 1 / 16
"""A channel whose weights cannot move its output by this share of a step has none."""
SILENT_MULTIPLIER = 2.0**-12
"""The most that such a channel's multiplier is, so that its bias keeps fractions of a step."""
MAX_SEARCHED_BITS = 6
"""Up to this width, clipping the largest weights can gain more than it costs, so scales are searched."""
SEARCHED_SCALES = 16
COARSEST_SEARCHED_SCALE = 1.15
"""As a share of the scale that just holds the largest weight."""
FINEST_SEARCHED_SCALE_PER_BIT = 0.1
"""The same: with 4 bits the search ends at 0.4."""
SEARCHED_POWERS_OF_TWO = 3
MIN_SCALE_GROWTH = 1.02
"""Each iteration raises the scale of a channel that overflows the accumulator by at least this factor."""

# Refitting and GPTQ

HESSIAN_ROWS_PER_INPUT = 64
MIN_HESSIAN_ROWS = 3072
MAX_HESSIAN_ROWS = 8192
"""A Hessian is estimated from `HESSIAN_ROWS_PER_INPUT` output positions for each input, within these bounds."""
MAX_HESSIAN_INPUTS = 1536
"""The cost grows with the cube of the inputs to one output. Wider layers get only bias correction."""
GPTQ_DAMPING = 0.01
"""The share of the Hessian's mean diagonal that is added to its diagonal."""
QUIET_GROUP_SHARE = 1e-4
"""A group whose inputs are all quiet is damped as if it had this share of the layer's mean energy."""
QUIET_CHANNEL_SHARE = 1e-3
"""The same for the power of an output channel whose shrinkage is estimated."""
RIDGES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, 1e4)
"""What cross-validation picks from, in the unit of the damping. The last all but turns refitting off."""
RIDGE_CAUTION = 4
"""The halves are more alike than calibration data and later data are, so the ridge that they pick is too weak."""

# Trials on held-out samples. A rise of the noise is a share of the noise before.

TOLERATED_RISE = 0.15
"""Headroom for rare values costs this much on samples that have none."""
TOLERATED_RESCALING_RISE = 1.0
"""That trial has only min/max ranges and nearest rounding, which differ this much by the luck of their mean errors."""
CHANCE_STANDARD_ERRORS = 2
"""A rise within this many standard errors is taken for chance."""
MAX_CHANCE_RISE = 3
"""Fourfold noise is a loss, however much the samples scatter."""

# Mixed precision

ELEMENT_WORK = 4
"""What requantizing or moving one value costs, roughly, in multiply-accumulates."""
MIN_WIDENING_WORK = 0.01
"""As a share of the model's work. No wide tensor is free: it takes RAM, and perhaps one more kernel."""
MIN_WIDENING_NOISE = 0.003
"""A tensor with less than this share of the noise that is left is not worth 16 bits."""
MIN_NOISE_LEFT = 0.01
"""Stands for the noise of the weights, which no wide activation removes."""
MAX_WIDTH_MEASUREMENTS = 14
"""Each compiles the model."""

# Recurrent state

HARMLESS_STATE_PEAK = 32.0
"""Up to here, 16 bits leave steps that are fine enough beside the unit-sized values that a cell adds."""
LOWEST_STATE_LIMIT = 8.0
"""The first limit that is tried. Each further one is twice the last."""
STATE_LIMIT_NOISE = 1e-5
"""The share of the outputs' power that a limit may change: 50 dB."""

# Inputs with evenly spaced values

MAX_INPUT_LEVELS = 256
LEVEL_TOLERANCE = 0.01
"""How far from a multiple of the step a value may lie, in steps."""

# Checks

MAX_MULTIPLIER_ERROR = 0.05
"""On average over a layer's channels."""
MAX_CLIPPED_SHARE = 0.02
EMPTY_SCALE = 1e-15
"""A scale up to this one stands for a range of nothing."""
CHECKED_SAMPLES = 64
