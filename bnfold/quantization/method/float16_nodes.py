"""Chooses the nodes that compute in float16, for a strongly typed target, which doesn't choose precisions itself.

A node stays in float32 if one of its tensors or scales is outside float16's range, or if rounding one of its tensors to
float16 adds too much noise.
"""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import replace
from itertools import chain, count

import numpy as np

from bnfold.data.batch import Batch
from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.operators import ARITHMETIC, DISCONTINUOUS, LINEAR, REARRANGING
from bnfold.graph.dtypes import FLOAT, FLOAT16, FLOATS, Array
from bnfold.graph.precision import rounding_to_float16
from bnfold.graph.proto import AttributeProto, NodeProto, label, standard_opset, subgraphs
from bnfold.measuring.ends import depending_on
from bnfold.measuring.goals import noise_ratio
from bnfold.measuring.ranking import BATCHES, noise_by_tensor
from bnfold.measuring.trials import Rounding, Trials
from bnfold.quantization.calibration import Calibration
from bnfold.quantization.float16 import Float16Part, keeps_its_type
from bnfold.quantization.method.ranges import finite_peak
from bnfold.quantization.network import Network, Weight
from bnfold.quantization.noise import Item, PlanTrials
from bnfold.quantization.plan import Plan, QuantizedWeight

_SMALLEST, _LARGEST = FLOATS[FLOAT16].smallest_normal, FLOATS[FLOAT16].largest
# The largest activation allowed in float16. Whole numbers are exact up to here, and it leaves a factor of 32 as
# headroom for other data.
_LARGEST_SEEN = 2048.0
# float16 may add this share of the int8 noise, or of the noise that the goal allows. That costs 0.4 dB.
_NOISE_SHARE = 0.1
# Each attempt ranks the remaining tensors again, because one very noisy tensor can hide the noise of others.
_ATTEMPTS, _ROUNDS = 3, 4
# The operators that carry a mask's huge value to its Softmax, and those that carry an epsilon to its division.
_PASS_A_MASK = ARITHMETIC | REARRANGING | {"Cast", "Concat", "ScatterND", "Sum", "Trilu", "Where"}
_PASS_AN_EPSILON = REARRANGING | {"Add", "Clip", "Max", "Pow", "Reciprocal", "Sqrt"}


def choose_float16_nodes(plan: Plan, calibration: Calibration) -> Plan:
    """Choose the plan's float16 nodes. This must run after every step that changes a scale or the network."""
    if not plan.options.rules.computes_in_float16:
        return plan
    network = plan.network
    peaks = _peaks(network, calibration.part(0, 0.3))
    unfit = _out_of_range(plan, peaks)
    convertible = {step: _float_tensors(step, peaks.keys()) for step in _convertible(network, peaks.keys())}
    floats = {step: names for step, names in convertible.items() if unfit.isdisjoint(names)}

    raised = {
        weight: _with_normal_scales(plan.weights[weight])
        for step in floats
        for weight in network.stored_weights.get(step, ())
        if weight in plan.weights and plan.weights[weight].scales.min() < _SMALLEST
    }
    noisy = _too_noisy(plan, {name for names in floats.values() for name in names}, raised, calibration.part(0.3, 1))
    nodes = {step.outputs[0] for step, names in floats.items() if noisy.isdisjoint(names)}
    weights = {weight: integers for weight, integers in raised.items() if weight.name not in noisy}
    left_out = [label(step.proto) for step in convertible if step.outputs[0] not in nodes]
    return replace(plan, weights={**plan.weights, **weights}, float16=Float16Part(nodes, set(peaks), left_out))


def _peaks(network: Network, calibration: Calibration) -> dict[str, float]:
    """The largest finite magnitude of each float32 tensor, constant or not."""
    flow = network.flow
    read = {name for step in flow.steps for name in (*step.reads, *step.outputs)}
    peaks = {name: finite_peak(network.array(name)) for name in read if network.is_float_constant(name)}

    def peak_if_float32(values: Array, _: Batch) -> float | None:
        return finite_peak(values) if values.dtype == np.float32 else None

    computed = sorted(name for name in read & network.shapes.keys() if not flow.is_constant(name))
    for found in calibration.observe(network, dict.fromkeys(computed, peak_if_float32)):
        peaks |= {name: max(peak, peaks.get(name, 0)) for name, peak in found.items() if peak is not None}
    return peaks


def _convertible(network: Network, floats: Set[str]) -> Iterator[Step]:
    """Yield the nodes that could run in float16: the layers and the nodes downstream of them, if the operator allows.

    Nodes with no layer upstream are left out. They are cheap, and may compute positions or indices that grow with the
    input.
    """
    flow = network.flow
    opset = standard_opset(network.model.proto)
    layers = (step for step in flow.steps if step.op in LINEAR or step in network.stored_weights)
    wanted = depending_on(flow, (name for step in layers for name in step.outputs))
    wanted &= network.activations | network.not_finite
    wanted -= {*network.uncalibrated, *flow.outputs}
    for step in flow.steps:
        # A tensor that is empty, or is a sequence, was not measured, so its type is not known here.
        is_measured = all(flow.is_constant(name) or 0 not in network.shapes.get(name, (0,)) for name in step.reads)
        is_plain = step.op not in DISCONTINUOUS and not subgraphs(step.proto)
        if step.outputs[0] in wanted and is_measured and is_plain and _takes_float16(step, opset, floats):
            yield step


def _takes_float16(step: Step, opset: int, floats: Set[str]) -> bool:
    """Whether a node's operator accepts float16 for its float inputs, and then returns float16 outputs."""
    from onnx import defs

    if not defs.has(step.op, opset, ""):
        return False
    schema = defs.get_schema(step.op, opset, "")
    converted = _float_tensors(step, floats)
    inputs, outputs = (
        [formals[min(position, len(formals) - 1)] for position, name in enumerate(names) if name in converted]
        for formals, names in ((schema.inputs, step.proto.input), (schema.outputs, step.proto.output))
    )
    follows_inputs = {formal.type_str for formal in outputs} <= {formal.type_str for formal in inputs}
    return bool(outputs) and follows_inputs and all("tensor(float16)" in formal.types for formal in inputs)


def _float_tensors(step: Step, floats: Set[str]) -> set[str]:
    """The inputs and outputs that are float16 if the step computes in it."""
    inputs = (name for position, name in enumerate(step.proto.input) if not keeps_its_type(step.proto, position))
    return {name for name in (*inputs, *step.outputs) if name in floats}


def _out_of_range(plan: Plan, peaks: Mapping[str, float]) -> set[str]:
    """The tensors whose values or quantization scale are outside float16's range, or could be on unseen data."""
    network, flow = plan.network, plan.network.flow
    limits = {name: _LARGEST if flow.is_constant(name) else _LARGEST_SEEN for name in peaks}
    large = {name for name, peak in peaks.items() if peak > limits[name]}
    small_scales = {name for name in plan.all_int8.sources if plan.grid(name, 8).scale < _SMALLEST}
    # Mask values and epsilons matter only with padding or rows of zeros, which the samples may lack. So they are
    # recognized by their magnitude.
    fixed = {name for name in peaks if flow.is_constant(name) or name in network.facts.shape_tensors}
    masks = {name for name in fixed if peaks[name] > _LARGEST / 2}
    epsilons = {name for name in fixed if 0 < peaks[name] < _SMALLEST and set(network.shapes.get(name, ())) <= {1}}
    return large | small_scales | _reached(flow, masks, _PASS_A_MASK) | _reached(flow, epsilons, _PASS_AN_EPSILON)


def _reached(flow: Dataflow, sources: Iterable[str], operators: Set[str]) -> set[str]:
    """The sources, and the tensors that are computed from them by these operators alone."""
    found = set(sources)
    for step in flow.steps:
        if step.op in operators and not found.isdisjoint(step.reads):
            found.update(step.outputs)
    return found


def _with_normal_scales(weight: QuantizedWeight) -> QuantizedWeight:
    """Requantize a weight with no scale below float16's smallest normal number.

    Smaller scales mostly belong to channels whose weights are almost zero, so little is lost.
    """
    scales = np.maximum(weight.scales, np.float32(_SMALLEST))
    return QuantizedWeight.nearest(weight.values, scales, weight.axis, np.iinfo(np.int8).max)


def _too_noisy(
    plan: Plan, tensors: Set[str], raised: Mapping[Weight, QuantizedWeight], calibration: Calibration
) -> set[str]:
    """The tensors that must stay in float32, so that float16 adds only a small share to the noise of int8.

    The candidates are `tensors`, which would be rounded to float16, and the weights in `raised`, which would be
    requantized with larger scales that float16 can hold.
    """
    network = plan.network
    goal = plan.options.goals.min_snr
    in_int8 = PlanTrials(plan, calibration)
    if not tensors:
        return set()
    items: list[Item] = [*plan.all_int8.sources, *plan.weights]
    allowed = _NOISE_SHARE * (in_int8.noise_of_all(items) if items else np.ones(1))
    if goal is not None:
        allowed = allowed.clip(max=_NOISE_SHARE * noise_ratio(goal))
    roundings = {
        name: [Rounding(rounding_to_float16(name, f"{name} (rounded)"), {name: f"{name} (rounded)"}, readers)]
        for name in sorted(tensors)
        if (readers := network.readers(name))
    }
    for weight, integers in raised.items():
        roundings[weight.name] = [_adding(network, weight.name, integers.values - plan.weights[weight].values)]
    trials = in_int8.trials
    noisy = set[str]()
    for attempt in count():
        if not roundings or (_noise_of_all(trials, roundings) <= allowed).all():
            break
        if attempt == _ATTEMPTS:
            return noisy | roundings.keys()
        noise = noise_by_tensor(trials, roundings, calibration.progress, _ROUNDS)
        left = np.sum(list(noise.values()), 0)
        for name in sorted(noise, key=lambda name: -np.nan_to_num(noise[name] / allowed).max()):
            noisy.add(name)
            del roundings[name]
            left -= noise[name]
            if (left <= allowed / 2).all():
                break
    return noisy


def _noise_of_all(trials: Trials, roundings: Mapping[str, list[Rounding]]) -> Array:
    together = list(chain(*roundings.values()))
    return next(trials.run_all({0: together}, trials.batches(BATCHES), lambda _, measure: measure(together)))[1]


def _adding(network: Network, name: str, error: Array) -> Rounding:
    """The graph edit that adds `error` to a constant."""
    constant = NodeProto(op_type="Constant", output=[f"{name} (rounded)"])
    stored = constant.attribute.add(name="value", type=AttributeProto.TENSOR).t
    stored.data_type = FLOAT
    stored.dims[:] = error.shape
    stored.raw_data = (network.array(name) + error).tobytes()
    return Rounding([constant], {name: constant.output[0]}, network.readers(name))
