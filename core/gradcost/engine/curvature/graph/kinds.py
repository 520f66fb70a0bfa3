"""What is known about autograd's nodes by their names.

The tables only spare work. A node that is in none of them is asked, in `probes`.
"""


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each keeps the entries and their row-major order.
RESHAPES = _kinds("Alias Clone ReshapeAlias Squeeze ToCopy Unsqueeze UnsafeView View")

# Linear maps of one tensor, which treat all samples alike if they keep them apart.
FIXED_MAPS = RESHAPES | _kinds(
    "AdaptiveAvgPool2D AdaptiveAvgPool3D AsStrided AvgPool2D AvgPool3D ChannelShuffle Col2Im "
    "ConstantPadNd Expand Flip Im2Col Mean Permute PixelShuffle PixelUnshuffle ReflectionPad1D "
    "ReflectionPad2D ReflectionPad3D Repeat ReplicationPad1D ReplicationPad2D ReplicationPad3D "
    "Roll Select Slice Sum T Transpose UpsampleBicubic2D UpsampleBilinear2D UpsampleLinear1D "
    "UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D UpsampleTrilinear3D"
)

# With the number of axes that each pools over.
MAX_POOLS = {
    "AdaptiveMaxPool2D": 2,
    "AdaptiveMaxPool3D": 3,
    "MaxPool2DWithIndices": 2,
    "MaxPool3DWithIndices": 3,
}

# Linear in each operand, so curved only where two operands depend on one parameter.
PRODUCTS = _kinds("Addmm Baddbmm Bmm Convolution Mm Mul")

BATCH_NORMS = _kinds("CudnnBatchNorm MiopenBatchNorm NativeBatchNorm")

PIECEWISE_LINEAR = _kinds("Abs Add Clamp Hardtanh LeakyRelu NativeDropout Neg Relu Rsub Sub")

POINTWISE = PIECEWISE_LINEAR | _kinds(
    "Celu Cos Div Elu Erf Exp Gelu Hardswish Log LogSigmoid MaskedFill Maximum Minimum Mish Mul "
    "Pow PreluKernel Sigmoid Silu Sin Softplus Sqrt Tanh Where"
)

NOT_POINTWISE = (
    FIXED_MAPS - RESHAPES | set(MAX_POOLS) | PRODUCTS - {"Mul"} | _kinds("LogSoftmax Softmax")
)

FLAT = FIXED_MAPS | PIECEWISE_LINEAR | set(MAX_POOLS) | _kinds("AccumulateGrad Cat Embedding Stack")

LINEAR = FIXED_MAPS | _kinds("Add Cat Gather Index MaskedFill Neg NllLoss NllLoss2D Sub")

# The one curved op of each loss whose Hessian is known.
LOSS_CORES = _kinds("BinaryCrossEntropyWithLogits LogSoftmax MseLoss")
