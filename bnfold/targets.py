"""What each runtime needs of an int8 model. docs/targets.md gives the source of each rule."""

from dataclasses import dataclass
from typing import Literal

TargetName = Literal["onnxruntime", "openvino", "tensorrt", "qnn"]
Fallback = Literal["float", "int16", "none"]
ActivationType = Literal["uint8", "int8"]


@dataclass(frozen=True)
class TargetRules:
    """Of several choices, the first is the default."""

    activations: tuple[ActivationType, ...]
    fallbacks: tuple[Fallback, ...]
    # The largest weight of a dense layer. Without VNNI, x86 adds two products in 16 bits, which 2 * 255 * 64 fits.
    weight_limit: int
    quantizes: Literal["layer inputs", "between layers", "everything"]
    # The layers that have an integer kernel.
    integer_layers: frozenset[str]
    is_symmetric: bool = False
    has_float_biases: bool = False
    # The others dequantize a weight once, as they compile.
    dequantizes_at_run_time: bool = False
    needs_fixed_shapes: bool = False
    # On x86 it has kernels only for uint8 activations, and converts an int8 one only if a single node reads it.
    converts_int8_on_x86: bool = False
    # The operators that it refuses to load with quantized weights.
    needs_float_weights: frozenset[str] = frozenset()
    # It merges a 16-bit x * Sigmoid(x) into the Conv before it, and then computes wrong values.
    miscompiles_16_bit_silu: bool = False
    # With a dynamic batch, it gets a Mul for each channel wrong after a Conv's activation, if that has one pixel.
    miscompiles_factors_of_one_pixel: bool = False
    # The narrowest range that it takes.
    least_width: float = 0


_DENSE = frozenset({"Conv", "Gemm", "MatMul"})
_ALL = _DENSE | {"ConvTranspose"}

TARGETS: dict[TargetName, TargetRules] = {
    "onnxruntime": TargetRules(
        ("uint8", "int8"),
        ("float", "int16", "none"),
        64,
        "between layers",
        _DENSE,
        dequantizes_at_run_time=True,
        converts_int8_on_x86=True,
    ),
    "openvino": TargetRules(
        ("uint8", "int8"),
        ("float", "none"),
        64,
        "layer inputs",
        _DENSE,
        needs_float_weights=frozenset({"GRU", "LSTM", "RNN"}),
        miscompiles_factors_of_one_pixel=True,
    ),
    "tensorrt": TargetRules(
        ("int8",), ("float", "none"), 127, "layer inputs", _ALL, is_symmetric=True, has_float_biases=True
    ),
    "qnn": TargetRules(
        ("uint8",),
        ("int16", "none"),
        127,
        "everything",
        _ALL,
        needs_fixed_shapes=True,
        miscompiles_16_bit_silu=True,
        least_width=1e-4,
    ),
}
