"""The steps that every model gets. They run the samples twice, and need no trials."""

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

# Each has many rows, and only their typical size is needed.
_SAMPLES_FOR_A_TYPICAL_ROW = 4


def calibrated(plan: Plan, calibration: Calibration) -> Plan:
    """A plan with everything in int8: with balanced channels, ranges, and fitted weights."""
    plan = balance_channels(plan, calibration.step("balancing channels"))
    plan = scale_tokens(plan, replace(calibration, most_samples=_SAMPLES_FOR_A_TYPICAL_ROW))
    extremes, layer_inputs = Extremes(plan), LayerInputs(plan, calibration.samples)
    calibration.step("measuring ranges").observe_with(plan.network, [extremes, layer_inputs])
    plan = round_weights(extremes.with_ranges())
    plan = fit_layers(plan, layer_inputs.moments(), calibration.step("fitting weights and biases"))
    return choose_float16_nodes(plan, calibration)
