"""ONNX's operators, grouped by how they round. The oracle sees the model's own nodes, so it goes by their names."""

import numpy as np


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CHOOSING = _names("""
    ArgMax ArgMin GlobalMaxPool Hardmax Max MaxPool MaxRoiPool Min NonMaxSuppression ReduceMax ReduceMin TopK Unique
    com.microsoft.MaxpoolWithMask com.microsoft.Unique
""")
EXACT = CHOOSING | _names("""
    Abs Cast CastLike Ceil CenterCropPad Clip Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace
    Dropout Equal Expand EyeLike Flatten Floor Gather GatherElements GatherND Greater GreaterOrEqual Identity IsInf
    IsNaN Less LessOrEqual MaxUnpool Neg NonZero OneHot Pad Relu Reshape ReverseSequence Round SequenceAt
    SequenceConstruct SequenceInsert Shape Sign Size Slice SpaceToDepth Split SplitToSequence Squeeze TensorScatter
    ThresholdedRelu Tile Transpose Trilu Unsqueeze Where
    Crop DynamicSlice MemcpyFromHost MemcpyToHost
    com.microsoft.ExpandDims com.microsoft.GatherND com.microsoft.Pad com.microsoft.Trilu
""")
# A whole number from these operators counts as exact. It is often a size or an index, which noise must not move.
ARITHMETIC = _names("Add CumSum Div Mod Mul Pow Range Reciprocal ReduceProd Sqrt Sub Sum Scale com.microsoft.Range")
FUNCTIONS = _names("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Sigmoid Sin Sinh Tan Tanh")
# These are computed as a difference of numbers near 1, here or in onnxruntime, so their error is absolute.
ABSOLUTE = _names("""
    Celu Elu GRU Gelu LSTM LogSoftmax Mish RNN Selu Softplus Swish ParametricSoftplus
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu
    com.microsoft.DynamicQuantizeLSTM
""")
# These may give 0 for a result below the smallest normal number.
FLUSHING = _names("Sigmoid Softmax")
# These compute coordinates in float32, whose rounding error is about this share of a pixel in a large image.
SAMPLING = dict.fromkeys(("DeformConv", "GridSample", "Resize", "RoiAlign", "Upsample"), 2.0**-14)
SAMPLING |= dict.fromkeys(("com.microsoft.CropAndResize", "com.microsoft.GridSample"), SAMPLING["GridSample"])
# The error of a bin is in proportion to the largest of its frame, even where the bin is exactly 0 for any real signal.
TRANSFORMS = ("DFT", "STFT")
# These quantise their own state in each step. Noise on the input is lost in its rounding, and must reach the state too.
REQUANTISING = ("com.microsoft.DynamicQuantizeLSTM",)
# Where keys are alike, noise on a query shifts all its scores alike, and softmax undoes that. So keys get noise too.
ATTENDING = ("Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")
QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "com.microsoft.QuantizeLinear")
# In these operators, onnxruntime's float32 drifts or has a large relative error, so the oracle uses float64.
IN_FLOAT64 = _names("""
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare Softmax LogSoftmax
    LayerNormalization RMSNormalization LpNormalization DFT STFT Einsum Exp Log Sigmoid Tanh Sin Cos
    SimplifiedLayerNormalization com.microsoft.CDist com.microsoft.Inverse
    com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization
""")


def is_float(value: object) -> bool:
    """Whether the value is an array that arithmetic rounds. An 8-bit float is not: it is a quantiser's result."""
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize > 1
