"""Sets of operators that share a property. Tables that map operators to rules are in the modules of those rules."""

BATCH_NORM = "BatchNormalization"
SCALER = "ai.onnx.ml::Scaler"
LAYER_NORMS = {"LayerNormalization", "RMSNormalization"}
NORMALIZATIONS = {BATCH_NORM, "GroupNormalization", "InstanceNormalization", *LAYER_NORMS}

CONVOLUTIONS, DENSE_LAYERS = {"Conv", "ConvTranspose"}, {"Gemm", "MatMul"}
LINEAR = CONVOLUTIONS | DENSE_LAYERS
RECURRENT = {"GRU", "LSTM", "RNN"}
# These are matched by op_type without the domain, since the fused operators are in onnxruntime's domain.
LAYERS = LINEAR | {"FusedConv", "FusedGemm"}
CHANNELS_FIRST_LAYERS = CONVOLUTIONS | {BATCH_NORM, "FusedConv"}

SCALING, SHIFTING = {"Mul", "Div"}, {"Add", "Sub"}
ARITHMETIC, SUMS = SCALING | SHIFTING, SHIFTING | {"Sum"}
POOLS, GLOBAL_POOLS = {"AveragePool", "MaxPool"}, {"GlobalAveragePool", "GlobalMaxPool"}
QUANTIZERS = {"DequantizeLinear", "QuantizeLinear", "com.microsoft::DequantizeLinear", "com.microsoft::QuantizeLinear"}

RESHAPING = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
# Each value of the result is a value of the first input.
REARRANGING = RESHAPING | {"DepthToSpace", "Expand", "Gather", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose"}
# An index that goes through these is still the same index.
KEEPS_INDICES = RESHAPING | {"Cast", "Expand", "Slice", "Transpose"}
# The result has the type and shape of the first input.
KEEPS_SHAPE = (NORMALIZATIONS - {"RMSNormalization"}) | {
    *("Clip", "Dropout", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Mish", "PRelu"),
    *("Reciprocal", "Relu", "Selu", "Sigmoid", "Softmax", "Softplus", "Sqrt", "Tanh"),
}
KEEPS_CHANNELS = ARITHMETIC | POOLS | QUANTIZERS | {BATCH_NORM, "Cast", "Clip", "Dropout", "Identity", "Pad", "Relu"}
KEEPS_CHANNELS |= {"Resize", "Sigmoid", "Tanh"}

# These are affine if all inputs but one are constant.
PRODUCTS = LINEAR | SCALING | {BATCH_NORM}
_LINEAR_MOVES = SUMS | {"Cast", "CastLike", "Concat", "Identity", "Pad", "Transpose"}
AFFINE = PRODUCTS | RESHAPING | _LINEAR_MOVES | {"AveragePool", "GlobalAveragePool"}
# Each result depends on a few neighbouring pixels, in the same way all over the image.
LOCAL = CHANNELS_FIRST_LAYERS | POOLS | SCALING | _LINEAR_MOVES | {"Clip", "LeakyRelu", "Relu", "Sigmoid", "Tanh"}
# onnxruntime's kernels for these have an absolute error, and not a relative one.
APPROXIMATED = {"Elu", "Erf", "Gelu", "Mish", "QuickGelu", "Sigmoid", "Softplus", "Tanh"}

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
# The result can jump when the input moves by one rounding error.
DISCONTINUOUS = (
    RANDOM
    | COMPARISONS
    | {
        *("ArgMax", "ArgMin", "Hardmax", "NonMaxSuppression", "NonZero", "TopK", "Unique"),
        *("Ceil", "Floor", "Mod", "Round", "Shrink", "Sign", "ThresholdedRelu"),
        *("DynamicQuantizeLinear", "QuantizeLinear"),
    }
)
# Operators of ai.onnx.ml, by op_type. A mapping's result depends on whether its input equals one of its keys.
MAPPINGS = {"CategoryMapper", "Imputer", "LabelEncoder", "OneHotEncoder"}
TREES = {"TreeEnsembleClassifier", "TreeEnsembleRegressor"}
# Any other operator outside the standard domain may be discontinuous.
CONTINUOUS_EXTENSIONS = {"com.microsoft::FusedConv", "com.microsoft::FusedGemm", "com.microsoft::FusedMatMul"}

READS_SHAPE_ONLY = {"Shape", "Size"}
# The inputs, as (operator, position), of which only the shape or the type is read.
SHAPE_INPUTS = {("Shape", 0), ("Size", 0), ("CastLike", 1), ("RandomNormalLike", 0), ("RandomUniformLike", 0)}
# Float inputs that must be exact: the smallest change alters a shape, or gives NaN.
EXACT_INPUTS = {"OneHot": (0, 1), "Pow": (1,), "Range": (0, 1, 2), "Resize": (1, 2), "Upsample": (1,)}
# Their results choose rows of other tensors. The smallest change may reorder those rows, or change how many there are.
SELECTORS = {"NonMaxSuppression", "NonZero", "TopK"}
