"""Decides which tensors are quantized: those that give a layer an integer kernel, and none for its own sake."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from math import prod

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import CONVOLUTIONS, EXACT_INPUTS, READS_SHAPE_ONLY, REARRANGING
from bnfold.graph.proto import attribute, subgraphs
from bnfold.quantization.network import Network
from bnfold.targets import Target

# They have integer kernels, and their results get a scale of their own. The writer makes a HardSigmoid an Add.
_ARITHMETIC = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "HardSigmoid", "LeakyRelu", "Mul", "Sigmoid"}
# Inputs, by position, that are settings, and stay floats even where everything else is quantized.
_SETTINGS = {**EXACT_INPUTS, "Clip": (1, 2), "Dropout": (1,), "Pad": (2,), "Pow": ()}


@dataclass
class Placement:
    # For each step that runs on quantized values: their width in bits, and the tensors that it reads so.
    bits: dict[Step, int] = field(default_factory=dict)
    inputs: dict[Step, list[str]] = field(default_factory=dict)
    # The tensors that such a step writes quantized, each with that step.
    written: dict[str, Step] = field(default_factory=dict)
    # A Relu or Clip whose work the range of its result does, by the step before it.
    absorbed: dict[Step, Step] = field(default_factory=dict)
    # For each quantized activation, the one whose range it has. An operator that only moves values keeps its input's.
    sources: dict[str, str] = field(default_factory=dict)

    def readers(self) -> dict[str, list[Step]]:
        found: dict[str, list[Step]] = {}
        for step, names in self.inputs.items():
            for name in names:
                found.setdefault(name, []).append(step)
        return found


def placed(network: Network, rules: Target, in_float: Set[str] = frozenset()) -> Placement:
    """With 8 bits wherever the target has use for them, except in the tensors `in_float`."""
    result, activations = Placement(), network.activations - in_float
    layers = set(filter(rules.has_integer_kernel, network.layers)) - network.kept_float
    available = {network.layers[step].data for step in layers}
    for step in network.flow.steps:
        clamp = _absorbed_clamp(network, step) if rules.quantizes != "layer inputs" else None
        outputs = [name for name in (clamp or step).outputs if name in network.activations]
        if step in layers:
            inputs = [network.layers[step].data]
            outputs = outputs if step.op in CONVOLUTIONS or rules.quantizes == "everything" else []
            outputs = [] if rules.quantizes == "layer inputs" else outputs
        elif rules.quantizes == "layer inputs":
            inputs, outputs = _residual_input(network, step, layers), []
        elif rules.quantizes == "everything":
            inputs = [] if step.outputs[0] in result.written else _all_inputs(network, step)
        else:
            inputs = _inputs_between_layers(network, step, result.written.keys(), available) if outputs else []
        if inputs and all(name in activations or network.flow.is_constant(name) for name in (*inputs, *outputs)):
            result.bits[step], result.inputs[step] = 8, inputs
            result.written |= dict.fromkeys(outputs, step)
            result.absorbed |= {step: clamp} if clamp and outputs else {}
    if rules.quantizes == "between layers":
        _drop_unwanted(network, result)
    for step, inputs in result.inputs.items():
        result.sources |= {name: name for name in inputs if name in activations and name not in result.sources}
        for name in result.absorbed.get(step, step).outputs:
            if name in result.written:
                result.sources[name] = result.sources.get(inputs[0], name) if moves_values(step) else name
    return result


def with_higher_precision(full: Placement, names: Set[str]) -> Placement:
    """Each step that writes or reads one of these tensors has 16 bits, on both sides."""
    readers = full.readers()
    wide = {step for name in names for step in (full.written.get(name), *readers.get(name, ())) if step}
    # A vocabulary's table stays in 8 bits, as weights do.
    wide -= {step for step in wide if step.op == "Gather" and full.inputs[step][0] not in full.sources}
    return Placement(full.bits | dict.fromkeys(wide, 16), full.inputs, full.written, full.absorbed, full.sources)


def between_quantized_tensors(network: Network, placement: Placement, work: Mapping[Step, float]) -> set[str]:
    """onnxruntime quantizes a float layer whose input and output are both quantized, so one of the two must not be.

    Returns that one for each layer that --keep-float names: whichever takes less other work out of int8.
    """
    found, readers = set[str](), placement.readers()

    def cost(source: str) -> float:
        names = [name for name, own in placement.sources.items() if own == source]
        return sum(
            work.get(step, 0)
            for name in names
            for step in (placement.written.get(name), *readers.get(name, ()))
            if step
        )

    for step in network.kept_float.intersection(network.layers):
        before, after = network.layers[step].data, [(_absorbed_clamp(network, step) or step).outputs[0]]
        while (
            (producer := network.flow.producers.get(before))
            and before not in placement.written
            and moves_values(producer)
        ):
            before = producer.reads[0]
        for name in after:
            after += (own for reader in network.readers(name) if moves_values(reader) for own in reader.outputs)
        outputs = {placement.sources[name] for name in after if name in placement.sources}
        if before in placement.written and outputs:
            found |= min({placement.sources[before]}, outputs, key=lambda sources: sum(map(cost, sources)))
    return found


def moves_values(step: Step) -> bool:
    if step.op == "Resize":  # in 8 bits, onnxruntime runs a cubic one as another interpolation
        is_plain = attribute(step.proto, "coordinate_transformation_mode") != "tf_crop_and_resize"
        return is_plain and attribute(step.proto, "mode") != "cubic" and not attribute(step.proto, "antialias")
    return step.op in REARRANGING or (step.op == "MaxPool" and len(step.outputs) == 1)


def _absorbed_clamp(network: Network, step: Step) -> Step | None:
    """A range from zero does the work of a Relu, or of a Clip from zero, if nothing else reads the values before it."""
    readers = network.flow.consumers.get(step.outputs[0], [])
    if (
        len(readers) != 1
        or moves_values(step)
        or readers[0] in network.kept_float
        or readers[0].reads[0] != step.outputs[0]
    ):
        return None
    bounds = network.clamp_bounds(readers[0])
    return readers[0] if bounds and bounds[0] == 0 < bounds[1] else None


def _inputs_between_layers(network: Network, step: Step, written: Set[str], read_by_layers: Set[str]) -> list[str]:
    """An operator runs on integers if its inputs are quantized anyway, or are small beside the others, as a gate is."""
    if step in network.kept_float or not (moves_values(step) or step.op in _ARITHMETIC):
        return []
    inputs = list(dict.fromkeys(step.reads[:1] if moves_values(step) else step.reads))
    if not network.activations.issuperset(inputs) or written.isdisjoint(inputs):
        return []
    size = prod(network.shapes[step.outputs[0]])
    others = (name for name in inputs if name not in written and name not in read_by_layers)
    return inputs if all(step.op != "Concat" and prod(network.shapes[name]) < size for name in others) else []


def _drop_unwanted(network: Network, placement: Placement) -> None:
    """What comes after the last layer stays in float, and so does whatever only leads to float operators."""
    wanted = set[str]()
    for step in reversed(list(placement.inputs)):
        outputs = placement.absorbed.get(step, step).outputs
        if step in network.layers or not wanted.isdisjoint(outputs):
            wanted.update(placement.inputs[step])
            continue
        del placement.bits[step], placement.inputs[step]
        placement.absorbed.pop(step, None)
        for name in outputs:
            placement.written.pop(name, None)


def _residual_input(network: Network, step: Step, layers: Set[Step]) -> list[str]:
    """With that input quantized, TensorRT and OpenVINO merge a residual Add into the Conv before it."""
    if step.op != "Add" or step in network.kept_float or not network.activations.issuperset(step.reads):
        return []
    for branch, residual in (step.reads, step.reads[::-1]):
        if (
            (producer := network.flow.producers.get(branch))
            and producer in layers
            and producer.op == "Conv"
            and branch != residual
        ):
            return [residual]
    return []


def _all_inputs(network: Network, step: Step) -> list[str]:
    if step.op in READS_SHAPE_ONLY or subgraphs(step.proto) or step.outputs[0] in network.flow.outputs:
        return []
    names = [name for at, name in enumerate(step.proto.input) if at not in _SETTINGS.get(step.op, ())]
    return [name for name in dict.fromkeys(names) if name in network.activations or network.is_float_constant(name)]
