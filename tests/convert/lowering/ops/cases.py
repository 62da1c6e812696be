"""For each op of the table: a function that uses it, and the arrays to run that on."""

import numpy as np
import tensorflow as tf

from tests.convert.oracle import integers, normal, v1, variable
from tests.convert.recurrent_graphs import block_cell, block_lstm, lstm_weights, swap, zero_state

raw = tf.raw_ops
X, Y = normal(4, 5, 6) * 2, normal(4, 5, 6, seed=1)
POSITIVE, SMALL = np.abs(X) + 0.1, np.tanh(X) * 0.9
HALVES = np.round(X * 2) / 2
ODD = np.where(X > 2, np.inf, np.where(X < -2, np.nan, X)).astype("float32")
WHOLE, DIVISORS = integers(9, 4, 5, 6, low=-9), integers(4, 4, 5, 1, low=1) * np.int32([1, -1] * 3)
IDS, LENGTHS = integers(5, 4, 3), np.int32([5, 0, 3, 1])
IMAGE, VIDEO = normal(4, 7, 6, 4) - 1, normal(4, 5, 4, 3, 2) - 1

CASES = {}


def case(names, function, *arrays):
    for name in names.split():
        CASES.setdefault(name, []).append((function, arrays or (X,)))


def each(names, call, *arrays):
    """A case for each op, given `call(op, *tensors)`."""
    for name in names.split():
        case(name, lambda *x, name=name: call(getattr(raw, name), *x), *arrays)


def unary(op, x):
    return op(x=x)


def binary(op, x, y):
    return op(x=x, y=y), op(x=x, y=y[:, :1])


each("Abs Neg Sign Square Exp Expm1 Sin Cos Atan Sinh Cosh Tanh Asinh Erf Erfc Sigmoid", unary)
each("Sqrt Rsqrt Reciprocal Inv Log Log1p", unary, POSITIVE)
each("Asin Acos Atanh Tan", unary, SMALL)
each("Acosh", unary, POSITIVE + 1)
each("Floor Ceil Round Rint", unary, HALVES)
each("IsNan IsInf IsFinite", unary, ODD)
each("LogicalNot", unary, X > 0)
each("ZerosLike OnesLike", unary, ODD)
each("Relu Relu6 Elu Selu Softplus Softsign", lambda op, x: op(features=x * 4))
each("Softmax LogSoftmax", lambda op, x: op(logits=x))
each("Identity Snapshot StopGradient PreventGradient", lambda op, x: op(input=x) + 1)
each("Add AddV2 Sub Mul RealDiv Div Maximum Minimum SquaredDifference Atan2", binary, X, Y)
each("FloorDiv FloorMod Mod TruncateMod", binary, HALVES, DIVISORS.astype("float32"))
each("FloorDiv FloorMod Mod TruncateMod Div TruncateDiv Mul Maximum", binary, WHOLE, DIVISORS)
each("Pow", binary, POSITIVE, Y)
each("DivNoNan", binary, X, np.round(Y))
each("MulNoNan", binary, ODD, np.round(Y))
each("Xlogy Xdivy", binary, np.round(Y), np.abs(np.round(Y)))
each("Equal NotEqual Less LessEqual Greater GreaterEqual", binary, WHOLE, DIVISORS)
each("LogicalAnd LogicalOr", binary, X > 0, Y > 0)
case("LeakyRelu", lambda x: tf.nn.leaky_relu(x, 0.3))
case("AddN", lambda x, y: tf.add_n([x, y, x]), X, Y)
case("ClipByValue", lambda x: raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5))
case("Cast", lambda x: [tf.cast(x, t) for t in (tf.int32, tf.bool, tf.float16)], HALVES)
case("Cast", lambda x: tf.cast(tf.clip_by_value(x, -3, 3), tf.int64), HALVES)
case("Select", lambda x, y: [v1.where(x > 0, x, y), v1.where(x[:, 0, 0] > 0, x, y)], X, Y)
case("SelectV2", lambda x: tf.where(x[..., :1] > 0, x, 7.0))
case("CheckNumerics", lambda x: tf.debugging.check_numerics(x, "x") + 1)
case("IdentityN", lambda x, y: tf.identity_n([x + 1, y * 2]), X, Y)
case("PlaceholderWithDefault", lambda x: x * v1.placeholder_with_default(2.0, []))
case("EnsureShape", lambda x: tf.ensure_shape(x, [None, 5, 6]) + 1)


def reductions(op, x):
    return (
        op(input=x, axis=[1, -1]),
        op(input=x, axis=1, keep_dims=True),
        op(input=x, axis=tf.zeros([0], tf.int32)),
    )


each("Sum Mean Prod Max Min EuclideanNorm", reductions, SMALL)
each("Sum Mean Max", reductions, WHOLE)
each("Max Min", lambda op, x, y: [op(input=v[:, :0], axis=1) for v in (x, y)], X, WHOLE)
each("Sum Mean", lambda op, x: x - op(input=x, axis=0))
each("All Any", lambda op, x: op(input=x, axis=2), X > -1)
each("ArgMax ArgMin", lambda op, x: [op(input=x, dimension=axis) for axis in (1, -1)], HALVES)
each("ArgMax ArgMin", lambda op, x: op(input=x * 0, dimension=2))  # -0 ties with 0
each(
    "Cumsum Cumprod",
    lambda op, x: [
        op(x=x, axis=1, exclusive=e, reverse=r) for e in (False, True) for r in (False, True)
    ],
    SMALL,
)
case("L2Loss", tf.nn.l2_loss)
case("TopKV2", lambda x: [*tf.math.top_k(x, 3), tf.sort(x, 1)], HALVES)
case("Equal", lambda x, y: raw.Equal(x=x, y=y, incompatible_shape_error=False), WHOLE, DIVISORS)
case("MatrixDiag", lambda x: raw.MatrixDiag(diagonal=x))
case("MatrixDiagPart", lambda x: raw.MatrixDiagPart(input=x))
each(
    "MatrixDiagV2 MatrixDiagV3",
    lambda op, x: op(diagonal=x[..., 0], k=0, num_rows=-1, num_cols=-1, padding_value=2.0),
)
each("MatrixDiagPartV2 MatrixDiagPartV3", lambda op, x: op(input=x, k=0, padding_value=0.0))
case("Roll", lambda x, n: [tf.roll(x, [-7, 2], [1, -1]), tf.roll(x, n[2], 1)], X, LENGTHS)
case("BroadcastArgs", lambda x: tf.broadcast_dynamic_shape(tf.shape(x[:, :1]), tf.shape(x)[1:]))
case("LinSpace", lambda x: [raw.LinSpace(start=1.0, stop=-2.0, num=n) for n in (tf.shape(x)[1], 1)])
case("SpaceToDepth", lambda x: tf.nn.space_to_depth(x[:, 1:], 2), IMAGE)
case("DepthToSpace", lambda x: tf.nn.depth_to_space(tf.tile(x, [1, 1, 1, 2]) * normal(8), 2), IMAGE)
case(
    "SoftmaxCrossEntropyWithLogits",
    lambda x, y: tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(y), x),
    X,
    Y,
)
case(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda x, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x[:, :3]),
    X,
    IDS,
)

case("MatMul", lambda x: tf.matmul(x[:, 0], variable("w", 3, 6), transpose_b=True))
case("MatMul", lambda x, y: tf.matmul(x[:, 0], y[:, 0], transpose_a=True), X, Y)
each(
    "BatchMatMul BatchMatMulV2",
    lambda op, x, y: [op(x=x, y=y, adj_x=True), op(x=x, y=y, adj_y=True)],
    X,
    Y,
)
case("BatchMatMulV3", lambda x: raw.BatchMatMulV3(x=x, y=variable("w", 6, 2), Tout=tf.float32))
case(
    "Einsum", lambda x, y: [tf.einsum(e, x, y) for e in ("btf,bsf->bts", "...f,...g->...gf")], X, Y
)
case(
    "Einsum", lambda x: [tf.einsum("btf,fu->btu", x, variable("w", 6, 2)), tf.einsum("btf->bf", x)]
)
case("MatrixBandPart", lambda x: [tf.linalg.band_part(x, *band) for band in ((-1, 0), (1, 2))])

case("Shape", lambda x: [tf.shape(x), x / tf.cast(tf.shape(x, tf.int64)[0], tf.float32)])
case("ShapeN", lambda x, y: tf.shape_n([x, y]), X, IMAGE)
case("Size", lambda x: raw.Size(input=x))
case("Rank", lambda x: x * tf.cast(raw.Rank(input=x), tf.float32))
case("Fill", lambda x: [tf.fill(tf.shape(x)[:2], 3.0), tf.fill([tf.shape(x)[0]], tf.shape(x)[1])])
case("BroadcastTo", lambda x: tf.broadcast_to(x[:, :1], tf.shape(x)))
case("Range", lambda x: [tf.range(1, tf.shape(x)[1], 2), tf.range(tf.shape(x)[1], -1, -2)])
case(
    "Range", lambda x: [x + tf.range(0.5, 3.5, 0.5), tf.range(tf.cast(tf.shape(x)[1], tf.float32))]
)
case("OneHot", lambda ids: [tf.one_hot(ids - 1, 3), tf.one_hot(ids, 5, 2, -1, axis=1)], IDS)
case("Reshape", lambda x: [tf.reshape(x, [-1, 3]), tf.reshape(x, [tf.shape(x)[0], -1, 2])])
case("ExpandDims", lambda x: [tf.expand_dims(x, axis) for axis in (1, -1)])
case("Squeeze", lambda x: [tf.squeeze(x[..., :1]), tf.squeeze(x[:, :1], [1])])
case("Transpose", lambda x: tf.transpose(x, [0, 2, 1]))
case("ConcatV2", lambda x, y: [tf.concat([x, y, x], axis) for axis in (1, -1)], X, Y)
case("Concat", lambda x, y: raw.Concat(concat_dim=0, values=[x, y]), X, Y)
case("Pack", lambda x, y: [tf.stack([x, y], axis) for axis in (1, -1)], X, Y)
case("Unpack", lambda x: tf.unstack(x, 5, axis=1))
case("Split", lambda x: tf.split(x, 3, -1))
case("SplitV", lambda x: tf.split(x, [1, -1, 2], 1))
case("Tile", lambda x: [tf.tile(x, [1, 2, 3]), tf.tile(x[:, :1], [1, tf.shape(x)[1], 1])])
case("Pad", lambda x: tf.pad(x, [[0, 0], [1, 8 - tf.shape(x)[1]], [0, 2]]))
case("PadV2", lambda x: tf.pad(x, [[0, 0], [2, 0], [0, 1]], constant_values=-1.5))
case(
    "MirrorPad",
    lambda x: [tf.pad(x, [[0, 0], [2, 1], [0, 3]], m) for m in ("REFLECT", "SYMMETRIC")],
)
case("ReverseV2", lambda x: tf.reverse(x, [1, -1]))
case("ReverseSequence", lambda x, n: tf.reverse_sequence(x, n, 1), X, LENGTHS)
case("ReverseSequence", lambda x, n: tf.reverse_sequence(x, n, 2), X, LENGTHS.astype("int64"))
case("ListDiff", lambda x: tf.reduce_sum(x, raw.ListDiff(x=[0, 1, 2], y=[0, 1])[0]))
case("InvertPermutation", lambda x: tf.transpose(x, tf.math.invert_permutation([1, 2, 0])))
case("SpaceToBatchND", lambda x: tf.space_to_batch(x, [2, 3], [[1, 0], [0, 3]]), IMAGE)
case("BatchToSpaceND", lambda x: tf.batch_to_space(x, [2, 2], [[1, 0], [0, 3]]), IMAGE)
case(
    "BatchToSpaceND",
    lambda x: v1.nn.convolution(x, variable("w", 3, 6, 2), "SAME", dilation_rate=[2]),
)

case("StridedSlice", lambda x: [x[:, 1:], x[:, -2:, ::2], x[:, :-1, 4:1:-2], x[:, ::-1], x[:, 9:]])
case("StridedSlice", lambda x: [x[..., 0], x[:, None, -1, ..., None], x[:, : tf.shape(x)[1] // 2]])
case("StridedSlice", lambda x: [x[:, -9:9], x[:, 3::-2], x[:, tf.shape(x)[1] - 7 :], x[:, :2]])
case("StridedSlice", lambda x, n: x[:, n[2]], X, LENGTHS)
case("Slice", lambda x: tf.slice(x, [0, 1, 2], [-1, tf.shape(x)[1] - 2, 3]))
case("Slice", lambda x, n: tf.slice(x, [0, n[3], 0], [-1, 2, -1]), X, LENGTHS)
case("Gather", lambda ids: raw.Gather(params=variable("w", 5, 2), indices=ids), IDS)
case("GatherV2", lambda x: [tf.gather(x, [[0, 2], [4, 1]], axis=1), tf.gather(x, 3, axis=-1)])
case("GatherV2", lambda x, ids: [tf.gather(x, ids, axis=a, batch_dims=1) for a in (1, 2)], X, IDS)
case(
    "GatherNd",
    lambda x, ids: [tf.gather_nd(x, ids % 4), tf.gather_nd(x, ids[..., :2] % 4)],
    X,
    IDS[:, None],
)
case(
    "GatherNd",
    lambda x, i: tf.gather_nd(x, tf.stack([tf.range(tf.shape(i)[0]), i[:, 0]], 1)),
    X,
    IDS,
)

case(
    "BiasAdd",
    lambda x: [tf.nn.bias_add(x, variable(f, 6 - (f == "NCHW")), f) for f in ("NHWC", "NCHW")],
)
case("BiasAddV1", lambda x: raw.BiasAddV1(value=x, bias=variable("b", 6)))
PADDINGS = ("SAME", "VALID")
for strides in (1, 2, [3, 1]):
    case(
        "Conv2D",
        lambda x, s=strides: [tf.nn.conv2d(x, variable(p, 2, 3, 4, 2), s, p) for p in PADDINGS],
        IMAGE,
    )
case(
    "Conv2D",
    lambda x: tf.nn.conv2d(x, variable("w", 2, 3, 4, 2), 1, "SAME", dilations=[3, 2]),
    IMAGE,
)
case(
    "Conv2D",
    lambda x: tf.nn.conv2d(x, variable("w", 2, 2, 2, 4), 1, [[0, 0], [2, 1], [0, 1], [0, 0]]),
    IMAGE,
)
case("Conv2D", lambda x: [tf.nn.conv1d(x, variable(p, 2, 6, 3), 2, p) for p in PADDINGS])
case("Conv2D", lambda x: tf.nn.conv2d(x, tf.tanh(variable("w", 3, 3, 4, 2)), 2, "SAME"), IMAGE)
case(
    "Conv3D",
    lambda x: tf.nn.conv3d(x, variable("w", 2, 2, 3, 2, 3), [1, 2, 1, 2, 1], "SAME"),
    VIDEO,
)
case(
    "DepthwiseConv2dNative",
    lambda x: [
        tf.nn.depthwise_conv2d(x, variable(p, 2, 3, 4, 2), [1, 2, 2, 1], p) for p in PADDINGS
    ],
    IMAGE,
)
WINDOWS = [((2, 2), (2, 2)), ((3, 2), (1, 1)), ((3, 4), (2, 3)), ((1, 2), (3, 3))]
each(
    "MaxPool AvgPool MaxPoolV2",
    lambda op, x: [
        op(
            **{"value" if op is raw.AvgPool else "input": x},
            ksize=[1, *k, 1],
            strides=[1, *s, 1],
            padding=p,
        )
        for k, s in WINDOWS
        for p in PADDINGS
    ],
    IMAGE,
)
each(
    "MaxPool3D AvgPool3D",
    lambda op, x: op(input=x, ksize=[1, 2, 3, 2, 1], strides=[1, 2, 1, 2, 1], padding="SAME"),
    VIDEO,
)
case("MaxPool", lambda x: tf.nn.max_pool1d(x, 2, 2, "SAME"))
case("MaxPool", lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]), IMAGE)
case(
    "ExtractImagePatches",
    lambda x: [
        tf.image.extract_patches(x, [1, *k, 1], [1, *s, 1], [1, 2, 1, 1], p)
        for k, s in WINDOWS[2:]
        for p in PADDINGS
    ],
    IMAGE,
)


def transposed_convolutions(x):
    def result(window, strides, padding):
        kernel = variable("w", *window, 4, 2)
        y = tf.nn.conv2d(x, kernel, strides, padding)
        return tf.nn.conv2d_transpose(y, kernel, tf.shape(x), strides, padding)

    return [result(*window, padding) for window in WINDOWS[2:] for padding in PADDINGS]


case("Conv2DBackpropInput", transposed_convolutions, IMAGE)
case("LRN", lambda x: tf.nn.lrn(x, 1, 2.0, 0.3, 0.7), IMAGE)
each(
    "ResizeBilinear ResizeNearestNeighbor",
    lambda op, x: [
        op(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
        for size in ([4, 9], [tf.shape(x)[1] * 2, 1])
        for corners, centres in ((False, False), (True, False), (False, True))
    ],
    IMAGE,
)


def statistics():
    return {
        "scale": variable("gamma", 4),
        "offset": variable("beta", 4),
        "mean": tf.constant(normal(4)),
        "variance": tf.constant(np.abs(normal(4))),
    }


each(
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    lambda op, x: op(x=x, **statistics(), is_training=False)[0],
    IMAGE,
)


def by_the_batch(op, x, **options):
    """Nothing keeps an average here, so the batch's statistics are all that there is."""
    return op(x=x, **statistics() | {"mean": [], "variance": []}, is_training=True, **options)[:3]


each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", by_the_batch, IMAGE)
each("FusedBatchNormV3", by_the_batch, IMAGE[:1, :1, :1])
each("FusedBatchNormV3", lambda op, x: by_the_batch(op, x, data_format="NCHW"), IMAGE[:, :4])

OPTIONS = {"use_peephole": True, "cell_clip": 0.6}
case(
    "BlockLSTM",
    lambda x: [
        swap(y) for y in block_lstm(swap(x), lstm_weights("a", 6, 3), forget_bias=0.3, **OPTIONS)
    ],
)
case(
    "BlockLSTM",
    lambda x: block_lstm(x, lstm_weights("a", 6, 3), (x[0, :, :3] * 4, x[1, :, :3]), 3)[1::5],
)
case(
    "BlockLSTMV2",
    lambda x: list(
        raw.BlockLSTMV2(
            seq_len_max=4,
            x=x,
            cs_prev=x[0, :, :3],
            h_prev=x[1, :, :3],
            **lstm_weights("a", 6, 3),
            **OPTIONS,
        )
    ),
)
case(
    "LSTMBlockCell",
    lambda x: list(
        raw.LSTMBlockCell(
            x=x[:, 0], cs_prev=x[:, 1, :3], h_prev=x[:, 2, :3], **lstm_weights("a", 6, 3), **OPTIONS
        )
    ),
)
case(
    "LSTMBlockCell",
    lambda x: block_cell(lstm_weights("a", 6, 3))(x[:, 0], zero_state(tf.shape(x)[0], 3))[1],
)
case(
    "GRUBlockCell",
    lambda x: list(
        raw.GRUBlockCell(
            x=x[:, 0],
            h_prev=x[:, 1, :3],
            w_ru=variable("w_ru", 9, 6),
            w_c=variable("w_c", 9, 3),
            b_ru=variable("b_ru", 6),
            b_c=variable("b_c", 3),
        )
    ),
)
case(
    "AudioSpectrogram",
    lambda x: raw.AudioSpectrogram(input=x, window_size=6, stride=4),
    normal(21, 3),
)
case(
    "Mfcc",
    lambda x: raw.Mfcc(
        spectrogram=x, sample_rate=8000, filterbank_channel_count=3, dct_coefficient_count=2
    ),
    POSITIVE,
)


def tensor_arrays(x):
    steps = tf.TensorArray(x.dtype, tf.shape(x)[1], clear_after_read=False).unstack(swap(x))
    pair = tf.TensorArray(x.dtype, 2, clear_after_read=False)
    pair = pair.write(0, steps.read(3)).write(1, steps.read(steps.size() - 1))
    return [swap(pair.stack()), swap(steps.gather([2, 0])), pair.concat()]


def array_size(x):
    handle, flow = raw.TensorArrayV3(size=tf.shape(x)[1], dtype=x.dtype)
    return x * tf.cast(raw.TensorArraySizeV3(handle=handle, flow_in=flow), x.dtype)


def differentiated_loop(x):
    v1.enable_control_flow_v2()
    y = tf.while_loop(lambda t, _: t < 2, lambda t, y: (t + 1, tf.tanh(y)), (0, x))[1]
    tf.gradients(y, x)
    return y


def tensor_lists(x):
    options = {"element_shape": -1, "element_dtype": x.dtype}
    steps = raw.TensorListFromTensor(tensor=swap(x), element_shape=-1)
    last = raw.TensorListLength(input_handle=steps) - 1
    row = raw.TensorListGetItem(input_handle=steps, index=last, **options)
    pair = raw.TensorListSetItem(
        input_handle=raw.TensorListReserve(num_elements=2, **options), index=0, item=row
    )
    picked = raw.TensorListGather(input_handle=steps, indices=[3, 1], **options)
    return swap(raw.TensorListStack(input_handle=pair, **options)), swap(picked)


case("TensorArrayV3 TensorArrayScatterV3 TensorArrayWriteV3", tensor_arrays)
case("TensorArrayReadV3 TensorArrayGatherV3 TensorArrayConcatV3", tensor_arrays)
case("TensorArraySizeV3", array_size)
case("TensorListFromTensor TensorListLength TensorListGetItem TensorListGather", tensor_lists)
case("TensorListReserve TensorListSetItem TensorListStack", tensor_lists)
case("EmptyTensorList", differentiated_loop)
