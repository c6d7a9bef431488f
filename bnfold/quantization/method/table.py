"""How everything gets into int8. Each step reads a plan, and returns a better one. docs/int8.md has their gains."""

from collections.abc import Callable

from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.balancing import balance_channels
from bnfold.quantization.method.compensation import fit_layers
from bnfold.quantization.method.factors import add_factors
from bnfold.quantization.method.float16_nodes import choose_float16_nodes
from bnfold.quantization.method.range_search import narrow_ranges
from bnfold.quantization.method.ranges import measure_ranges
from bnfold.quantization.method.token_scales import scale_tokens
from bnfold.quantization.method.uncalibrated import keep_uncalibrated_in_float
from bnfold.quantization.method.weights import round_weights
from bnfold.quantization.plan import Plan

METHOD: list[tuple[str, Callable[[Plan, Calibration], Plan]]] = [
    ("finding ranges that the samples don't show", keep_uncalibrated_in_float),
    ("finding where channels need factors", add_factors),
    ("balancing channels", balance_channels),
    ("scaling tokens", scale_tokens),
    ("measuring ranges", measure_ranges),
    ("narrowing ranges", narrow_ranges),
    ("rounding weights", round_weights),
    ("fitting weights and biases", fit_layers),
    ("choosing float types", choose_float16_nodes),
]
