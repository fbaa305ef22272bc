"""A small graph for each operator, with the types in which TensorFlow Lite Micro and LiteRT run it."""

from typing import NamedTuple

import numpy as np

TYPES = {"float": np.float32, "int8": np.int8, "int16": np.int16, "uint8": np.uint8}
ALL = "float int8 int16"
NARROW = "float int8"
IMAGE = (1, 7, 6, 4)
SAME, VALID = 0, 1
ACTIVATIONS = {"relu": 1, "relu_n1_to_1": 2, "relu6": 3, "tanh": 4, "sign_bit": 5}


class Case(NamedTuple):
    build: object
    micro: str = ALL
    """The types for which TensorFlow Lite Micro is the oracle."""
    litert: str = ""
    """Further ones, which only LiteRT runs, or runs as the file describes."""
    wide_steps: int = 6
    """How far a result of 16 bits may be off. The kernels interpolate in small tables."""
    steps: int = 1


def window(stride=(1, 1), padding=SAME, **more):
    return {"strideH": stride[0], "strideW": stride[1], "padding": padding, **more}


def conv(b, x=None, channels=4, size=(3, 2), **options):
    weights = b.weights(6, *size, channels, axis=0)
    return b.CONV_2D(x or b.input(*IMAGE), weights, b.bias(6), table="Conv2D", **window(**options))


def depthwise(b, multiplier, **options):
    weights = b.weights(1, 3, 3, 4 * multiplier, axis=3)
    options = window(depthMultiplier=multiplier, **options)
    return b.DEPTHWISE_CONV_2D(b.input(*IMAGE), weights, b.bias(4 * multiplier), table="DepthwiseConv2D", **options)


def transposed(b, result, size, **options):
    operands = [1, *result, 5], b.weights(5, *size, 4, axis=0), b.input(*IMAGE), b.bias(5)
    return b.TRANSPOSE_CONV(*operands, table="TransposeConv", **window(**options))


def dense(b, *shape, axis=None, **options):
    return b.FULLY_CONNECTED(b.input(*shape), b.weights(5, 12, axis=axis), b.bias(5), table="FullyConnected", **options)


def pool(kind, **options):
    options = window(filterHeight=3, filterWidth=2, **options)
    return lambda b: b.operator(kind, b.input(*IMAGE), table="Pool2D", **options)


def unary(kind, *constants, shape=(2, 3, 4), range=(-3, 4), **options):
    return lambda b: b.operator(kind, b.input(*shape, range=range), *constants, **options)


def positive(kind):
    return unary(kind, range=(0.5, 4))


def binary(kind, range=(-1, 3), **options):
    return lambda b: b.operator(kind, b.input(2, 3, 4), b.input(3, 1, range=range), **options)


def integers(kind, **options):
    def build(b):
        operands = b.input(3, 4, dtype=np.int32, range=(-50, 50)), b.input(4, dtype=np.int32, range=(1, 7))
        return b.operator(kind, *operands, results=[np.int32], **options)

    return build


def flags(kind, count, *constants, **options):
    return lambda b: b.operator(
        kind, *(b.input(3, 2, dtype=bool) for _ in range(count)), *constants, results=[bool], **options
    )


def index(b, *shape, below):
    return b.input(*shape, dtype=np.int32, range=(0, below))


def image(kind, *constants, **options):
    return unary(kind, *constants, shape=IMAGE, **options)


def behind_conv(kind, *constants, **options):
    """There the operator gets its input with the channels first."""
    return lambda b: b.operator(kind, conv(b), *constants, **options)


def resize(kind, table, size, **options):
    return image(kind, size, table=table, **options)


def nearest(size, **options):
    return resize("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", size, **options)


def bilinear(size, **options):
    return resize("RESIZE_BILINEAR", "ResizeBilinear", size, **options)


def strided(begin, end, strides, **masks):
    return image("STRIDED_SLICE", begin, end, strides, table="StridedSlice", **masks)


def dilated_by_batches(b):
    x = b.SPACE_TO_BATCH_ND(b.input(*IMAGE), [2, 3], [[2, 1], [3, 3]])
    return b.BATCH_TO_SPACE_ND(conv(b, x, padding=VALID), [2, 3], [[0, 1], [1, 0]])


def computed_shape(b):
    x = b.input(*IMAGE)
    shape = b.SHAPE(x, table="Shape", outType=2, results=[np.int32])
    rows = b.STRIDED_SLICE(shape, [1], [2], [1], table="StridedSlice", shrinkAxisMask=1, results=[np.int32])
    return b.RESHAPE(x, b.PACK(rows, -1, table="Pack", valuesCount=2, results=[np.int32]))


def magnitudes(b, kind):
    return b.operator(kind, b.RFFT2D(b.input(3, 1, 14), [1, 16], results=[np.complex64]))


THREE = [np.float32] * 3
PADS = [[0, 0], [2, 1], [0, 3], [1, 2]]

CASES = {
    "conv": Case(conv, litert="uint8"),
    "conv_strided": Case(lambda b: conv(b, stride=(2, 3))),
    "conv_valid_dilated": Case(lambda b: conv(b, padding=VALID, dilationHFactor=2, dilationWFactor=3)),
    "conv_same_dilated": Case(lambda b: conv(b, dilationHFactor=2, dilationWFactor=3)),
    "conv_grouped": Case(lambda b: conv(b, channels=2)),
    "conv_3d": Case(
        lambda b: b.CONV_3D(
            b.input(1, 4, 5, 4, 2), b.weights(2, 3, 2, 2, 3), b.bias(3), table="Conv3D", **window((2, 1), strideD=1)
        ),
        micro="",
        litert="float",
    ),
    **{
        f"conv_{name}": Case(
            lambda b, number=number: conv(b, b.input(*IMAGE, range=(-9, 9)), fusedActivationFunction=number)
        )
        for name, number in ACTIVATIONS.items()
    },
    "depthwise": Case(lambda b: depthwise(b, 1, stride=(2, 2), fusedActivationFunction=3), litert="uint8"),
    "depthwise_multiplier": Case(lambda b: depthwise(b, 3, padding=VALID, dilationWFactor=2)),
    "transposed_same": Case(lambda b: transposed(b, (14, 18), (3, 4), stride=(2, 3))),
    "transposed_same_odd": Case(lambda b: transposed(b, (13, 16), (4, 2), stride=(2, 3))),
    "transposed_valid": Case(lambda b: transposed(b, (16, 6), (3, 1), stride=(2, 1), padding=VALID)),
    "transposed_relu": Case(
        lambda b: transposed(b, (7, 12), (1, 4), stride=(1, 2), fusedActivationFunction=1), micro="", litert=ALL
    ),
    "dense": Case(lambda b: dense(b, 1, 12, fusedActivationFunction=2), litert="uint8"),
    "dense_by_channel": Case(lambda b: dense(b, 2, 12, axis=0)),
    "dense_flattening": Case(lambda b: dense(b, 2, 3, 2, 4)),
    "dense_on_sequence": Case(lambda b: dense(b, 1, 3, 12, keepNumDims=True, fusedActivationFunction=1)),
    "dense_without_bias": Case(
        lambda b: b.FULLY_CONNECTED(b.input(1, 9), b.weights(4, 9), None, table="FullyConnected")
    ),
    "batch_matmul": Case(lambda b: b.BATCH_MATMUL(b.input(2, 3, 4), b.input(2, 4, 5), table="BatchMatMul")),
    "batch_matmul_adjoint": Case(
        lambda b: b.BATCH_MATMUL(b.input(2, 4, 3), b.values(1, 5, 4), table="BatchMatMul", adjX=True, adjY=True)
    ),
    "average_pool": Case(pool("AVERAGE_POOL_2D", stride=(2, 1)), litert="uint8"),
    "average_pool_valid": Case(pool("AVERAGE_POOL_2D", stride=(2, 2), padding=VALID, fusedActivationFunction=1)),
    "max_pool": Case(pool("MAX_POOL_2D", stride=(2, 3), fusedActivationFunction=2), litert="uint8"),
    "l2_pool": Case(pool("L2_POOL_2D", stride=(2, 2)), "float"),
    "bilinear": Case(bilinear([10, 4]), NARROW, "int16 uint8", wide_steps=128),
    "bilinear_aligned": Case(bilinear([13, 9], alignCorners=True), NARROW, "int16", wide_steps=128),
    "bilinear_centred": Case(bilinear([14, 12], halfPixelCenters=True), NARROW, "int16", wide_steps=128),
    "nearest": Case(nearest([21, 4])),
    "nearest_aligned": Case(nearest([13, 11], alignCorners=True)),
    "nearest_centred": Case(nearest([14, 9], halfPixelCenters=True)),
    "nearest_on_borders": Case(nearest([49, 74], halfPixelCenters=True, alignCorners=True), "", ALL),
    "softmax": Case(unary("SOFTMAX", table="Softmax", beta=1.0), litert="uint8"),
    "softmax_beta": Case(behind_conv("SOFTMAX", table="Softmax", beta=0.5)),
    "log_softmax": Case(unary("LOG_SOFTMAX", shape=(3, 8)), NARROW),
    "l2_normalization": Case(unary("L2_NORMALIZATION", table="L2Norm"), NARROW, "uint8"),
    "local_response": Case(
        image(
            "LOCAL_RESPONSE_NORMALIZATION", table="LocalResponseNormalization", radius=1, bias=2.0, alpha=0.3, beta=0.6
        ),
        "",
        "float",
    ),
    "add": Case(binary("ADD", table="Add", potScaleInt16=False, fusedActivationFunction=1), litert="uint8"),
    "add_constant": Case(lambda b: b.ADD(conv(b), b.values(6), table="Add", potScaleInt16=False)),
    "add_layouts": Case(lambda b: b.ADD(conv(b), b.input(6, 1), table="Add", potScaleInt16=False)),
    "add_n": Case(lambda b: b.ADD_N(x := b.input(2, 3), b.REVERSE_V2(x, [0]), b.REVERSE_V2(x, [1])), NARROW, steps=2),
    "sub": Case(binary("SUB", table="Sub", potScaleInt16=False, fusedActivationFunction=2)),
    "mul": Case(binary("MUL", table="Mul", fusedActivationFunction=3), litert="uint8"),
    "div": Case(binary("DIV", (1, 3), table="Div"), NARROW, "int16"),
    "maximum": Case(binary("MAXIMUM")),
    "minimum": Case(binary("MINIMUM")),
    "squared_difference": Case(binary("SQUARED_DIFFERENCE")),
    "floor_div": Case(binary("FLOOR_DIV", (0.3, 1)), "float"),
    "floor_mod": Case(binary("FLOOR_MOD", (-1, -0.3)), "float"),
    "pow": Case(unary("POW", 1.5, range=(0.5, 4)), "", "float"),
    "atan2": Case(lambda b: b.ATAN2(b.input(3, 4), b.input(3, 4)), "", "float"),
    "prelu": Case(lambda b: b.PRELU(conv(b), b.weights(1, 1, 6))),
    "add_integers": Case(integers("ADD", table="Add", fusedActivationFunction=1), "", "float"),
    "mul_integers": Case(integers("MUL", table="Mul"), "float"),
    "floor_div_integers": Case(integers("FLOOR_DIV"), "", "float"),
    "floor_mod_integers": Case(integers("FLOOR_MOD"), "", "float"),
    "xor_integers": Case(integers("BITWISE_XOR"), "", "float"),
    **{kind.lower(): Case(unary(kind)) for kind in ("ABS", "RELU")},
    **{kind.lower(): Case(unary(kind), litert="uint8") for kind in ("LOGISTIC", "TANH")},
    **{kind.lower(): Case(unary(kind), "float") for kind in ("CEIL", "COS", "FLOOR", "NEG", "ROUND", "SIN", "SQUARE")},
    **{kind.lower(): Case(unary(kind), "", NARROW) for kind in ("RELU_N1_TO_1", "RELU_0_TO_1")},
    "relu6": Case(unary("RELU6", range=(-3, 9)), "float", "int8 int16"),
    "elu": Case(unary("ELU"), NARROW),
    "exp": Case(unary("EXP"), "float", "int8 int16"),
    "gelu": Case(unary("GELU", table="Gelu"), "", ALL),
    "gelu_by_tanh": Case(unary("GELU", table="Gelu", approximate=True), "", ALL),
    "hard_swish": Case(unary("HARD_SWISH"), NARROW, "uint8"),
    "leaky_relu": Case(unary("LEAKY_RELU", table="LeakyRelu", alpha=0.3)),
    "sign": Case(unary("SIGN"), "", "float"),
    "log": Case(positive("LOG"), "float", "int8 int16"),
    "sqrt": Case(positive("SQRT"), "float", "int8 int16"),
    "rsqrt": Case(positive("RSQRT")),
    "fake_quant": Case(unary("FAKE_QUANT", table="FakeQuant", min=-1.1, max=3.0, numBits=4), "", "float"),
    **{
        kind.lower(): Case(binary(kind, results=[bool]), NARROW, "int16")
        for kind in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
    },
    **{
        kind.lower(): Case(lambda b, kind=kind: b.operator(kind, index(b, 9, below=3), 1, results=[bool]), "float")
        for kind in ("EQUAL", "NOT_EQUAL")
    },
    "logical_and": Case(flags("LOGICAL_AND", 2), "float"),
    "logical_or": Case(flags("LOGICAL_OR", 2), "float"),
    "logical_not": Case(flags("LOGICAL_NOT", 1), "float"),
    "reduce_all": Case(flags("REDUCE_ALL", 1, [1], table="Reducer"), "float"),
    "reduce_any": Case(flags("REDUCE_ANY", 1, [1], table="Reducer"), "", "float"),
    "select": Case(lambda b: b.SELECT(b.input(3, dtype=bool), b.input(3, 3), b.input(3, 3)), "", ALL),
    "select_v2": Case(lambda b: b.SELECT_V2(b.input(4, dtype=bool), b.input(3, 4), b.input(3, 1))),
    "cast_to_integers": Case(unary("CAST", range=(-50, 50), results=[np.int32]), "float"),
    "cast_to_float": Case(lambda b: b.CAST(b.input(5, dtype=np.int8, range=(-99, 99))), "float"),
    "mean": Case(image("MEAN", [1, 2], table="Reducer"), litert="uint8"),
    "mean_behind_conv": Case(behind_conv("MEAN", [2, 1], table="Reducer")),
    "mean_kept": Case(behind_conv("MEAN", [-1, 1], table="Reducer", keepDims=True)),
    "sum": Case(behind_conv("SUM", [2], table="Reducer")),
    "reduce_max": Case(image("REDUCE_MAX", [1, 3], table="Reducer"), NARROW, "int16"),
    "reduce_min": Case(image("REDUCE_MIN", [2], table="Reducer", keepDims=True), NARROW, "int16"),
    "reduce_prod": Case(unary("REDUCE_PROD", [1], table="Reducer"), "", ALL),
    "arg_max": Case(image("ARG_MAX", [-1], table="ArgMax", outputType=2, results=[np.int32]), NARROW),
    "arg_min": Case(image("ARG_MIN", [1], table="ArgMin", outputType=2, results=[np.int32]), NARROW),
    "cumsum": Case(unary("CUMSUM", 1, range=(-3, 3), table="Cumsum"), NARROW),
    "cumsum_backwards": Case(unary("CUMSUM", -1, range=(-3, 3), table="Cumsum", exclusive=True, reverse=True), NARROW),
    "reshape": Case(behind_conv("RESHAPE", [2, -1]), litert="uint8"),
    "reshape_by_option": Case(image("RESHAPE", table="Reshape", newShape=[4, -1, 7])),
    "reshape_by_shape": Case(computed_shape),
    "squeeze": Case(unary("SQUEEZE", shape=(1, 3, 1, 2), table="Squeeze", squeezeDims=[2])),
    "squeeze_all": Case(unary("SQUEEZE", shape=(1, 3, 1, 2), table="Squeeze")),
    "expand_dims": Case(unary("EXPAND_DIMS", -2)),
    "transpose": Case(behind_conv("TRANSPOSE", [2, 0, 3, 1])),
    "broadcast_to": Case(unary("BROADCAST_TO", [2, 3, 4], shape=(3, 1))),
    "broadcast_args": Case(
        lambda b: b.BROADCAST_TO(b.input(3, 1), b.BROADCAST_ARGS([3, 1], [2, 1, 5], results=[np.int32])), "", "float"
    ),
    "tile": Case(unary("TILE", [1, 2, 3]), "", ALL),
    "reverse": Case(unary("REVERSE_V2", [1, 2])),
    "concatenation": Case(
        lambda b: b.CONCATENATION(conv(b), b.input(1, 7, 6, 2), b.values(1, 7, 6, 1), table="Concatenation", axis=-1),
        litert="uint8",
    ),
    "pack": Case(lambda b: b.PACK(b.input(2, 3), b.input(2, 3), table="Pack", valuesCount=2, axis=-1)),
    "unpack": Case(unary("UNPACK", table="Unpack", num=3, axis=1, results=THREE)),
    "split": Case(lambda b: b.SPLIT(3, conv(b), table="Split", numSplits=3, results=THREE)),
    "split_v": Case(behind_conv("SPLIT_V", [2, -1, 1], 1, table="SplitV", numSplits=3, results=THREE)),
    "pad": Case(image("PAD", PADS), litert="uint8"),
    "pad_behind_conv": Case(behind_conv("PAD", PADS)),
    "pad_with_value": Case(lambda b: b.PADV2(b.input(*IMAGE), PADS, b.values(1))),
    "mirror_pad": Case(behind_conv("MIRROR_PAD", PADS, table="MirrorPad"), NARROW, "int16"),
    "mirror_pad_symmetric": Case(behind_conv("MIRROR_PAD", PADS, table="MirrorPad", mode=1), NARROW, "int16"),
    "depth_to_space": Case(unary("DEPTH_TO_SPACE", shape=(1, 2, 3, 8), table="DepthToSpace", blockSize=2), NARROW),
    "space_to_depth": Case(unary("SPACE_TO_DEPTH", shape=(1, 4, 6, 3), table="SpaceToDepth", blockSize=2), NARROW),
    "space_to_batch": Case(dilated_by_batches, "", ALL),  # The other runtime pads with what its arena held.
    "slice": Case(image("SLICE", [0, 2, 1, 0], [1, 3, -1, 2])),
    "slice_at_computed_place": Case(lambda b: b.SLICE(b.input(6, 5), index(b, 2, below=3), [3, 2])),
    "strided_slice": Case(strided([0, -5, 1, 0], [1, 99, 5, 0], [1, 2, 1, 1], endMask=8)),
    "strided_slice_backwards": Case(strided([0, 5, 0, 0], [0, 1, 0, 0], [1, -2, -1, 1], beginMask=13, endMask=13)),
    "strided_slice_index": Case(strided([0, -1, 1, 2], [1, 0, 4, 3], [1, 1, 1, 1], shrinkAxisMask=10)),
    "strided_slice_offset": Case(strided([0, 2, 1, 0], [1, 3, 2, 4], [1, 1, 1, 1], offset=True), "", ALL),
    "strided_slice_ellipsis": Case(
        strided([0, 0, 0, 1], [0, 0, 0, 3], [1] * 4, shrinkAxisMask=1, ellipsisMask=2, newAxisMask=4), "", ALL
    ),
    "gather": Case(unary("GATHER", [[2, 0], [1, 1]], table="Gather", axis=1), NARROW, "int16"),
    "gather_computed": Case(
        lambda b: b.GATHER(b.values(9, 4), index(b, 1, 5, below=9), table="Gather"), NARROW, "int16"
    ),
    "gather_by_batch": Case(
        lambda b: b.GATHER(b.input(2, 3, 4, 2), index(b, 2, 5, below=4), table="Gather", axis=2, batchDims=1),
        NARROW,
        "int16",
    ),
    "gather_nd": Case(lambda b: b.GATHER_ND(b.input(3, 4, 2), index(b, 5, 2, below=3)), NARROW, "int16"),
    "embedding_lookup": Case(lambda b: b.EMBEDDING_LOOKUP(index(b, 5, below=9), b.values(9, 4)), NARROW, "int16"),
    "scatter_nd": Case(lambda b: b.SCATTER_ND(index(b, 5, 1, below=4), b.input(5, 2), [4, 2]), "", "float"),
    "dynamic_update_slice": Case(
        lambda b: b.DYNAMIC_UPDATE_SLICE(b.input(4, 5, 2), b.input(2, 3, 2), index(b, 3, below=5))
    ),
    "one_hot": Case(
        lambda b: b.ONE_HOT(b.input(2, 3, dtype=np.int32, range=(-2, 6)), 4, 2.0, -1.0, table="OneHot", axis=1),
        "",
        "float",
    ),
    "reverse_sequence": Case(
        lambda b: b.REVERSE_SEQUENCE(b.input(2, 5, 3), index(b, 2, below=6), table="ReverseSequence", seqDim=1),
        "",
        "float int16",
    ),
    "top_k": Case(unary("TOPK_V2", 3, shape=(2, 9), results=[np.float32, np.int32]), "", ALL),
    "fill": Case(lambda b: b.FILL([2, 3], b.input()), NARROW, "int16"),
    "zeros_like": Case(lambda b: b.ADD(x := b.input(2, 3), b.ZEROS_LIKE(x), table="Add"), "float"),
    "range": Case(lambda b: b.ADD(b.input(4), b.RANGE(1.0, 3.0, 0.5), table="Add"), "", "float"),
    "rank": Case(
        lambda b: b.ADD(x := index(b, 2, 3, below=9), b.RANK(x, results=[np.int32]), table="Add", results=[np.int32]),
        "",
        "float",
    ),
    **{
        kind.lower(): Case(lambda b, kind=kind: magnitudes(b, kind), "", "float")
        for kind in ("COMPLEX_ABS", "REAL", "IMAG")
    },
}
