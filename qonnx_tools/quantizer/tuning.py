"""The quantizer's heuristic constants. Those that follow from a format or bound the memory stand beside their use.

Those of `int8` and `auto` were chosen with the SQNR of the nine small models of docs/accuracy.md in view. Small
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
FEWEST_BYTE_STEPS = 4
"""Layers read an input of bytes that spans fewer, such as flags, with a finer scale.

A bias has the step of the input times that of the weights, which cost a one-hot input 3 dB.
"""
STEP_SLACK = 1.001
"""Lets a scale that is a rounding error above an input's step count as that step."""
PROBABILITY_HEADROOM = 2
"""The range of a final Softmax ends at so many times its highest score, or at 1."""

# Saturating readers

SATURATION_MARGIN = 2
"""Readers are examined out to this many times the values seen."""
SATURATION_POINTS = 2049
SATURATION_GUARD_BITS = 2
"""A function has saturated where it changes by less than a step of its output with this many more bits."""
UNEVEN_MASK_MARGIN = 5
"""A tensor with more than two levels is a mask if it goes this many times lower than one must. Less fits 16 bits."""
COUNTING_HEADROOM = 8
"""Whole numbers get codes for fractions too, which keep the next bias fine, only beyond so many times their range."""
CUT_HEADROOM = 1.5
"""The same for an input that holds indices beside real values, which need those fractions."""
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
UNEVEN_OUTPUT_SHARE = 1 / 32
"""An output is scaled in float if one of its quantities covers less than this share of its range: three of 8 bits."""
SMALL_CHANNEL_ROOM = 4
"""Its small channels are then enlarged only until they cover a quarter of the range."""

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
SMALL_MULTIPLIER_QUANTILE = 0.05
SMALL_MULTIPLIER_BITS = 6
"""With narrow weights, a layer's multiplier at that quantile keeps so many significant bits."""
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
WIDE_STORE_WORK = 1
"""What writing a value of 16 bits adds, in the same unit."""
SPARE_WEIGHTS = 16 * 1024
"""Stands for the flash that code takes, so that the few weights of a tiny model do not count as much."""
FITTED_NOISE_SHARE = 0.1
"""What GPTQ and bias correction leave of the noise of rounding weights to nearest. Measured on one small CNN."""
MIN_WIDENING_WORK = 0.01
"""As a share of the model's work. No wide tensor is free: it takes RAM, and perhaps one more kernel."""
NEGLIGIBLE_WORK = 0.005
"""What a candidate adds up to this share of the work need not pay for itself in noise."""
MIN_WIDENING_NOISE = 0.003
"""A tensor with less than this share of the noise that is left is not worth 16 bits."""
MIN_NOISE_LEFT = 0.01
"""Stands for the noise of the weights, which no wide activation removes."""
MAX_WIDTH_MEASUREMENTS = 14
"""Each compiles the model."""
MIN_NOISE_FOR_A_TRY = 0.04
"""A smaller share of the noise that is left is not worth another measurement, in a model that is good already."""
LIKE_SIZE = 0.7
"""Where the largest tensor does not fit the RAM, those above this share of its size are in doubt too."""
WORK_DOUBT = 2
"""A candidate that is expected to take up to this many times the cycles that are left is still tried alone."""
CYCLES_MARGIN = 1.25
"""After a choice that took too many cycles, others are expected to take this much more than it suggests."""

# What `auto_widths` takes for nearly free

FREE_GROWTH = 1.06
"""Of flash or RAM, where the run favours that."""
FREE_CYCLES_GROWTH = 1.07
FREE_STALL_WEIGHT = 1 / 3
"""Stalls depend on memory that is often assumed, and more RAM can buy them back."""
FREE_CYCLES = 1500
"""What one more kernel takes to start, which in a tiny model is more than that."""
FREE_RAM_GROWTH = 1.2
FREE_RAM = (1024, 3 * 1024)
"""Or half as much again, within these bytes, if that is more. Both count from the RAM without scratch."""
LEAST_RAM_GROWTH = 1.04
"""Of all the RAM, for a model whose scratch has taken up that growth."""
FREE_FLASH_GROWTH = 1.1
FREE_FLASH = 2 * 1024
"""Kernels for 16 bits are more code."""
FREE_CODE = 12 * 1024
"""The flash may grow by so much if that is not for weights, as a wide tensor may need row tiles."""
FREE_MEASUREMENTS = (1, 10)
FREE_MEASURED_LAYERS = 450
"""The least and the most measurements, and between those, the layers that all of them compile together."""
SMALL_OUTPUT = 1024
"""In values."""
TINY_OUTPUT = 16
"""One of so few values gets 16 bits whatever that costs."""
SURE_LOGIT = 4.0
"""The input of a final sigmoid reaches this, which is 98%, though calibration saw no event."""
PEAK_SPARE_RANGE = 4.0
"""However far the highest sample is above the usual ones, a spare range holds it up to so many times."""
OUTPUT_SPARE_RANGE = 8.0
"""Three of the eight further bits."""
STATE_SPARE_RANGE = 4.0
"""A recording shows little of where slow state can drift. But it needs fine steps too, or small changes are lost."""
SCORE_SPARE_RANGE = 32.0
"""A squared error needs the square of the room that the error gets."""

# How it rescues a poor model

NEAR_AIM_DB = 1.0
CHANNEL_ALLOWANCE_DB = 5
"""The worst channel may be this far under the aim. By chance alone, it is by a few dB."""
FEATURE_ALLOWANCE_DB = 10
"""The same for one of many channels."""
RARE_ALLOWANCE_DB = 10
"""The same for rare samples. They only have to survive, and many of them are near ties."""
OVERSHOOT_DB = 1.0
"""A round plans for this much more than the aim, as noises do not quite add up."""
MODERATE_RAM_GROWTH = 1.3
MODERATE_RAM = 16 * 1024
"""RAM decides which chip a product needs. It grows by more than that factor, or these bytes, only for a model ..."""
FAR_FROM_AIM_DB = 6
"""... that is otherwise this far from an aim."""
SPARE_RANGE_WORTH_DB = 3
"""Such a model gives up its spare ranges, if that gains more than this."""
MAX_RESCUE_ROUNDS = 5
MIN_ROUND_GAIN_DB = 0.3
RESCUE_MEASUREMENTS = 6
RESCUE_TRACING_WORK = 2e9
"""About two seconds a round."""
LEAST_DB_FOR_ALL_WORK = 3
"""Doubling the cycles has to gain this much."""
FLOAT_WORK = 2
"""What a float step adds to the work of its layer. It is that with an FPU, so that every core gets the same remedy."""
FLOAT_WEIGHT_BYTES = 2
"""Beyond those of 16 bits."""
FLOAT_WORTH_DB = 3
"""Float steps are kept if they gain this much in all."""
MAX_DROPPED_FLOATS = 8
"""So many are then tried again in integers. Each try rounds the weights anew."""

# Wide dynamic range

STEEP_ERROR = 1 / 64
"""How far rounding may move a root or a logarithm of the quietest value seen, as a share of its range."""
DIVISOR_ERROR = 1 / 8
"""The same for the least divisor, as a share of it."""
NARROW_NEED = 2.0**-7
WIDE_NEED = 2.0**-14
"""The steps that 8 and 16 bits offer, as shares of a tensor's peak. Both allow for a sign, and 16 for headroom."""
FLOAT_HEADROOM = 256
"""For energies that are stored as floats. It takes 8 of the 64 octaves that logarithms span."""
FLOOR_WIDENING = 2
"""By this factor a narrow inner tensor's range may grow, to hold the floor of a logarithm that no sample reached."""
FEWEST_FLOOR_STEPS = 32
"""A floor that is nearer to zero is not put on a code, as that would coarsen the scale by more than 3%."""

# Recurrent state

HARMLESS_STATE_PEAK = 32.0
"""Up to here, 16 bits leave steps that are fine enough beside the unit-sized values that a cell adds."""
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

# Fitting a limit on flash. Tuned on nine models of 6,000 to 260,000 weights, for the Cortex-M4.

SURELY_FITS = 1.2
SURELY_FITS_BYTES = 1536
"""With this many times its estimate, and these bytes more, a model fits without being linked."""
FIT_PRIORITIES = (0.4, 1.5, 3, 6, 12, 25, 400)
"""What a percent of flash is worth in percent of cycles. The back end must try these too when it keeps a limit."""
FIT_MOST_SLOWDOWN = 1.95
FIT_SLOW_PENALTY = 20
"""Beyond that factor on the cycles without a limit, one percent more has to remove this many percent of the noise."""
FIT_RELUCTANCES = (1.25, 1.6, 2, 2.5, 3.2, 4)
"""Tried on a design that is too slow: the factors by which unpacking has to save more flash."""
FIT_LOST_SPEED = 1.5
"""Packing is taken to cost a layer at most so many times the cycles of unpacking."""
FIT_RAM_WEIGHT = 0.5
FIT_SPARE_RAM = 8192
"""With no limit on it, a percent of the RAM and these bytes is worth so many percent of the noise."""
FIT_FEW_BITS = 3.5
"""For each weight. With fewer, the slowest kernels are tried too."""
FIT_QUIET_ACTIVATIONS = 0.2
"""If they make less than this share of the noise, the model is also tried with no wide tensors."""
FIT_MARGIN = 0.002
FIT_MARGIN_BYTES = 16
"""For what fitting the weights changes in the size of the constants."""
FIT_REFUSAL_MARGINS = 4
"""A refusal names a limit with so many margins to spare, so that a run under it succeeds."""
FIT_WORTH_FILLING = 0.01
"""If a larger share of the limit is left over, bits are allocated once more."""
FIT_OTHER_KERNELS = 0.97
"""A build with under this share of the expected cycles has other kernels than were expected."""
FIT_ROOM_FOR_SPEED = 0.97
"""Where the model takes less of its limit than this, the back end searches for faster kernels that fit."""
FIT_ATTEMPTS = 7
FIT_SHOWN_SHARES = (0.8, 0.9, 1.1, 1.25)
"""Of the flash that was taken: the other limits that the report estimates."""
FIT_SHOWN_SPEEDUP = 0.1
"""Other kernels are shown if their cycles differ by about this share."""
