"""What each kind of routine does, for the comment above it. A kind is the same on every instruction set."""

_PURPOSES = {
    # Moving operands to where a microkernel wants them.
    "border": "Copies a window that overhangs the image to scratch, with its padding",
    "copy": "Copies runs of elements to their places in the output",
    "dwconv_extract": "Copies rows of one channel into a padded plane in scratch",
    "dwconv_prepare": "Unpacks one channel's weights for the depthwise filter",
    "fill": "Fills scratch with the code of the padding",
    "im2col": "Copies the window of each output pixel to a patch in scratch, in the form that the GEMM reads",
    "im2col_sparse": "Lists the values of each output pixel's window that are not zero, for the GEMM",
    "indirection": "Lists the address of each tap of each output pixel, or of the padding, and calls the filter",
    "pad": "Writes the padding of a strip of input rows in scratch",
    "stage": "Copies constants from flash to scratch",
    "strip": "Copies input rows to a strip in scratch, in the form that the GEMM reads",
    "unpack": "Restores bit-packed constants from flash to scratch",
    "unpack_weights": "Widens bit-packed weights to the form that the kernel reads",
    # Sums of products.
    "dwconv": "Filters each channel by its own weights, adds its bias, and requantizes the sums",
    "finish": "Adds the bias to a panel's sums, and requantizes them to outputs",
    "float_depthwise": "Filters each channel of one pixel by its own weights, in float, and clamps the sums",
    "float_tile": "Multiplies patches by panels of weights, in float, adds the bias, and clamps the sums",
    "gemm": "Multiplies patches of the input by panels of weights, adds the bias, and requantizes the sums",
    "gemm_long": "Multiplies patches by panels of weights, with 64-bit sums, adds the bias, and requantizes them",
    "gemm_sparse": "Multiplies the listed values of patches by their weights, adds the bias, and requantizes the sums",
    "gemm_thin": "Multiplies short patches by weights held in registers, adds the bias, and requantizes the sums",
    "kronecker": "Convolves a strip, with several products in each long multiplication, and requantizes the sums",
    "matmul": "Multiplies two matrices of activations, and requantizes the sums",
    "planes": "Goes through the channels of a depthwise convolution, one plane at a time",
    "row_sum": "Sums the codes of a patch, which undoes the offset of the weights",
    "sums": "Sums the products of one or two patches with one panel of weights",
    "winograd": "Goes through the tiles of a convolution by Winograd's method",
    "winograd_gemm": "Multiplies transformed tiles by transformed weights, transforms the sums back, and requantizes",
    "winograd_input": "Applies Winograd's transform to one tile of the input",
    "winograd_weights": "Applies Winograd's transform to weights, into scratch",
    # Windows and rows.
    "blend": "Computes one output pixel as a weighted sum of input pixels",
    "blend_columns": "Interpolates between the columns of a blended row, and requantizes",
    "blend_rows": "Interpolates between input rows, into scratch",
    "exponentiate": "Looks up the exponential of each value's distance from the row's greatest, and sums those",
    "interpolate": "Computes one output pixel as a weighted sum of input pixels",
    "moments": "Sums a row's values and their squares",
    "pool": "Reduces each window of each channel to its extreme or its scaled sum",
    "scale": "Scales a row by the factor found for it, and requantizes it",
    "softmax_outputs": "Scales a row's exponentials by the reciprocal of their sum",
    "softmax_sum": "Finds a row's greatest value, and the sum of its exponentials",
    # Spectra.
    "band_powers": "Sums the weighted powers of the bins in each band",
    "bands": "Sums the weighted bins of each band",
    "clear": "Clears the sums in which frames overlap",
    "codes": "Rescales the channels of a frame to output codes",
    "copy_frame": "Copies the samples of a frame to scratch",
    "direct_transform": "Computes a discrete Fourier transform term by term",
    "logarithms": "Takes the logarithm of each channel of a frame, and rescales it to an output code",
    "magnitudes": "Takes the magnitude of each bin",
    "overlap": "Adds a windowed frame to the ones that it overlaps",
    "powers": "Computes the power of each bin or band",
    "radix": "Computes one stage of butterflies of a fast Fourier transform",
    "samples": "Rescales finished sums of frames to output codes",
    "tangle": "Joins the bins of a real signal into the input of a complex transform of half the size",
    "untangle": "Splits a complex transform of half the size into the bins of the real signal",
    "window": "Multiplies the samples of a frame by the window",
    "wrap_round": "Repeats the transform's first point after its last",
    # Selection.
    "heap_rise": "Puts an entry into a heap of candidates, from its end",
    "heap_sink": "Replaces the root of a heap of candidates",
    "heap_sort": "Sorts a heap of candidates, best first",
    "skip": "Finds the next position whose code is above the threshold",
}


def purpose_of(hint: str) -> str:
    """Any other function is named for what it computes, such as a layer's whole algorithm, or `exp`."""
    kind = hint.rstrip("0123456789").removesuffix("_")
    return _PURPOSES.get(kind) or f"Computes the {hint.replace('_', ' ')}"
