"""The calibration steps that every model gets. They run the calibration samples twice."""

from dataclasses import replace

from bnfold.quantization.calibration import Calibration
from bnfold.quantization.method.balancing import balance_channels
from bnfold.quantization.method.compensation import fit_layers
from bnfold.quantization.method.float16_nodes import choose_float16_nodes
from bnfold.quantization.method.layer_inputs import LayerInputs
from bnfold.quantization.method.ranges import Extremes
from bnfold.quantization.method.token_scales import scale_tokens
from bnfold.quantization.method.weights import round_weights
from bnfold.quantization.plan import Plan

# Row scales need only a typical row's magnitude, and each sample has many rows, so a few samples are enough.
_SAMPLES_FOR_A_TYPICAL_ROW = 4


def calibrated(plan: Plan, calibration: Calibration) -> Plan:
    """Calibrate a plan with everything in int8: balance its channels, measure its ranges, and fit its weights."""
    plan = balance_channels(plan, calibration.step("balancing channels"))
    plan = scale_tokens(plan, replace(calibration, most_samples=_SAMPLES_FOR_A_TYPICAL_ROW))
    extremes, layer_inputs = Extremes(plan), LayerInputs(plan, calibration.samples)
    calibration.step("measuring ranges").observe_with(plan.network, [extremes, layer_inputs])
    plan = round_weights(extremes.with_ranges())
    plan = fit_layers(plan, layer_inputs.moments(), calibration.step("fitting weights and biases"))
    return choose_float16_nodes(plan, calibration)
