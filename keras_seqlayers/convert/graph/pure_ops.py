"""The only ops that are ever handed to TensorFlow. None reads or writes outside its own run."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


PURE_OPS = _names("""
    Const Placeholder PlaceholderWithDefault Identity IdentityN NoOp Snapshot StopGradient
    PreventGradient EnsureShape
    BlockLSTM BlockLSTMV2 LSTMBlockCell GRUBlockCell CTCGreedyDecoder SparseToDense

    Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv
    IsFinite IsInf IsNan LeakyRelu Log Log1p LogSoftmax LogicalNot Neg Reciprocal Relu Relu6 Rint
    Round Rsqrt Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Square Tan Tanh

    Add AddN AddV2 Atan2 BiasAdd BiasAddV1 ClipByValue Div DivNoNan Equal FloorDiv FloorMod Greater
    GreaterEqual Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow
    RealDiv Select SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlogy

    All Any ArgMax ArgMin Cumprod Cumsum EuclideanNorm L2Loss Max Mean Min Prod Sum TopKV2
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum MatMul SoftmaxCrossEntropyWithLogits
    SparseSoftmaxCrossEntropyWithLogits

    AvgPool AvgPool3D BatchNormWithGlobalNormalization Conv2D Conv2DBackpropInput Conv3D
    DepthwiseConv2dNative FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 LRN MaxPool MaxPool3D
    MaxPoolV2 ExtractImagePatches ResizeBilinear ResizeNearestNeighbor AudioSpectrogram Mfcc

    BatchToSpaceND BroadcastArgs BroadcastTo Concat ConcatV2 DepthToSpace DynamicPartition
    DynamicStitch ExpandDims Fill Gather GatherNd GatherV2 InvertPermutation ListDiff MatrixBandPart
    MirrorPad OneHot OnesLike Pack Pad PadV2 ParallelDynamicStitch Range Rank Reshape Reverse
    ReverseSequence ReverseV2 Roll Shape ShapeN Size Slice SpaceToBatchND SpaceToDepth Split SplitV
    Squeeze StridedSlice Tile Transpose Unique Unpack Where ZerosLike LinSpace
    MatrixDiag MatrixDiagV2 MatrixDiagV3 MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3

    Enter Exit LoopCond Merge NextIteration Switch If StatelessIf While StatelessWhile

    TensorArrayV3 TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayReadV3 TensorArrayScatterV3
    TensorArraySizeV3 TensorArrayWriteV3 EmptyTensorList TensorListFromTensor TensorListGather
    TensorListGetItem TensorListLength TensorListPushBack TensorListReserve TensorListSetItem
    TensorListStack
""")

# What only the check runs, since it takes the file as it is. These read or unpack a value.
READ_OPS = _names("""
    ReadVariableOp ResourceGather ResourceGatherNd VariableShape DisableCopyOnRead Dequantize
    OptionalFromValue OptionalNone FakeParam
""")
# The check's own variables, which live and die with its session, and the writes that carry state.
VARIABLE_OPS = _names("""
    VariableV2 Assign AssignAdd AssignSub
    VarHandleOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp
""")

# These often lie before a cut. TensorFlow is asked for their shapes, never to run the graph.
SHAPE_ONLY_OPS = _names("""
    DecodeRaw DecodeWav ParseExample ParseExampleV2 ParseSingleExample
    RaggedTensorToTensor RandomUniform StatelessRandomUniform StatelessRandomUniformV2 StringSplit
    StringSplitV2 StringToHashBucket StringToHashBucketFast StringToHashBucketStrong StringToNumber
    BesselI0 BesselI0e BesselI1 BesselI1e Betainc Dawsn Digamma Erfinv Expint Igamma Igammac Lgamma
    Ndtri NextAfter Polygamma Spence Xlog1py Zeta BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift
    RightShift Angle Complex ComplexAbs Conj Imag Real FFT IFFT RFFT IRFFT
""")
