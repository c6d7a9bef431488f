"""Decides which tensors to quantize: only those that let a layer, or a node between layers, use an integer kernel."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from math import prod

from bnfold.graph.analysis.dataflow import Step
from bnfold.graph.analysis.operators import CONVOLUTIONS, EXACT_INPUTS, READS_SHAPE_ONLY, REARRANGING
from bnfold.graph.proto import attribute, subgraphs
from bnfold.quantization.network import Network
from bnfold.targets import Target

# These operators have integer kernels, and their outputs get their own scale. HardSigmoid is written as an Add.
_ARITHMETIC = {"Add", "AveragePool", "Concat", "GlobalAveragePool", "HardSigmoid", "LeakyRelu", "Mul", "Sigmoid"}
# The input positions that hold settings and not data. They stay in float even if everything else is quantized.
_SETTINGS = {**EXACT_INPUTS, "Clip": (1, 2), "Dropout": (1,), "Pad": (2,), "Pow": ()}


@dataclass
class Placement:
    """Which nodes run on quantized values, and which tensors are quantized for them."""

    # For each quantized step: its activations' bit width, and the inputs that it reads in quantized form.
    bits: dict[Step, int] = field(default_factory=dict)
    inputs: dict[Step, list[str]] = field(default_factory=dict)
    # The tensors that are quantized as soon as they are produced, each with its producer.
    written: dict[str, Step] = field(default_factory=dict)
    # Maps a step to the Relu or Clip after it, if that is dropped because the quantization range does its clipping.
    absorbed: dict[Step, Step] = field(default_factory=dict)
    # Maps each quantized activation to the tensor whose range it uses. That is itself, unless its producer only moves
    # values, in which case it keeps the input's range.
    sources: dict[str, str] = field(default_factory=dict)

    def readers(self) -> dict[str, list[Step]]:
        """For each quantized tensor, the quantized steps that read it."""
        found: dict[str, list[Step]] = {}
        for step, names in self.inputs.items():
            for name in names:
                found.setdefault(name, []).append(step)
        return found


def placed(network: Network, rules: Target, in_float: Set[str] = frozenset()) -> Placement:
    """Quantize to 8 bits wherever the target can use an integer kernel, except for the tensors in `in_float`."""
    result = Placement()
    activations = network.activations - in_float
    layers = set(filter(rules.has_integer_kernel, network.layers)) - network.kept_float
    available = {network.layers[step].data for step in layers}
    for step in network.flow.steps:
        clamp = _absorbed_clamp(network, step) if rules.quantizes != "layer inputs" else None
        outputs = [name for name in (clamp or step).outputs if name in network.activations]
        if step in layers:
            inputs = [network.layers[step].data]
            has_quantized_output = rules.quantizes == "everything" or (
                rules.quantizes == "between layers" and step.op in CONVOLUTIONS
            )
            outputs = outputs if has_quantized_output else []
        elif rules.quantizes == "layer inputs":
            inputs, outputs = _residual_input(network, step, layers), []
        elif rules.quantizes == "everything":
            inputs = [] if step.outputs[0] in result.written else _all_inputs(network, step)
        else:
            inputs = _inputs_between_layers(network, step, result.written.keys(), available) if outputs else []
        if inputs and all(name in activations or network.flow.is_constant(name) for name in (*inputs, *outputs)):
            result.bits[step], result.inputs[step] = 8, inputs
            result.written |= dict.fromkeys(outputs, step)
            if clamp and outputs:
                result.absorbed[step] = clamp
    if rules.quantizes == "between layers":
        _drop_unneeded(network, result)
    # Find the tensor whose range each quantized activation uses.
    for step, inputs in result.inputs.items():
        result.sources |= {name: name for name in inputs if name in activations and name not in result.sources}
        for name in result.absorbed.get(step, step).outputs:
            if name in result.written:
                result.sources[name] = result.sources.get(inputs[0], name) if moves_values(step) else name
    return result


def with_higher_precision(all_int8: Placement, names: Set[str]) -> Placement:
    """A copy of a placement in which the nodes that read or write the tensors in `names` run in 16 bits.

    All the activations that such a node reads and writes become 16-bit, and not only the named one.
    """
    readers = all_int8.readers()
    wide = {step for name in names for step in (all_int8.written.get(name), *readers.get(name, ())) if step}
    # An embedding table stays in 8 bits, like other weights.
    wide -= {step for step in wide if step.op == "Gather" and all_int8.inputs[step][0] not in all_int8.sources}
    return Placement(
        all_int8.bits | dict.fromkeys(wide, 16), all_int8.inputs, all_int8.written, all_int8.absorbed, all_int8.sources
    )


def between_quantized_tensors(network: Network, placement: Placement, work: Mapping[Step, float]) -> set[str]:
    """The extra tensors to leave in float, so that onnxruntime doesn't quantize the layers that are kept in float.

    onnxruntime quantizes a float layer if both its input and its output are quantized, so one of the two must stay in
    float. That also takes its other layers out of int8, so the one that affects fewer multiply-adds is chosen.
    """
    found = set[str]()
    readers = placement.readers()

    def cost(source: str) -> float:
        names = [name for name, its_source in placement.sources.items() if its_source == source]
        return sum(
            work.get(step, 0)
            for name in names
            for step in (placement.written.get(name), *readers.get(name, ()))
            if step
        )

    for step in network.kept_float.intersection(network.layers):
        # Look past the steps that only move values, on both sides of the layer.
        before = network.layers[step].data
        after = [(_absorbed_clamp(network, step) or step).outputs[0]]
        while (
            (producer := network.flow.producers.get(before))
            and before not in placement.written
            and moves_values(producer)
        ):
            before = producer.reads[0]
        for name in after:
            after += (output for reader in network.readers(name) if moves_values(reader) for output in reader.outputs)
        outputs = {placement.sources[name] for name in after if name in placement.sources}
        if before in placement.written and outputs:
            found |= min({placement.sources[before]}, outputs, key=lambda sources: sum(map(cost, sources)))
    return found


def moves_values(step: Step) -> bool:
    """Whether a step can run on quantized values without changing their scale, as a Reshape or a MaxPool can."""
    if step.op == "Resize":  # onnxruntime runs an 8-bit cubic Resize with a different interpolation
        is_plain = attribute(step.proto, "coordinate_transformation_mode") != "tf_crop_and_resize"
        return is_plain and attribute(step.proto, "mode") != "cubic" and not attribute(step.proto, "antialias")
    return step.op in REARRANGING or (step.op == "MaxPool" and len(step.outputs) == 1)


def _absorbed_clamp(network: Network, step: Step) -> Step | None:
    """The Relu, or Clip with a minimum of zero, that is a node's only reader, or None.

    It can be dropped, because quantizing to a range that starts at zero does the same clipping.
    """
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
    """The inputs to quantize for a step between layers, or [] if the step should run in float.

    It runs on integers if at least one input is already quantized, and each other input is either quantized for a layer
    anyway or is smaller than the output, as a squeeze-and-excitation gate is.
    """
    if step in network.kept_float or not (moves_values(step) or step.op in _ARITHMETIC):
        return []
    inputs = list(dict.fromkeys(step.reads[:1] if moves_values(step) else step.reads))
    if not network.activations.issuperset(inputs) or written.isdisjoint(inputs):
        return []
    size = prod(network.shapes[step.outputs[0]])
    others = (name for name in inputs if name not in written and name not in read_by_layers)
    return inputs if all(step.op != "Concat" and prod(network.shapes[name]) < size for name in others) else []


def _drop_unneeded(network: Network, placement: Placement) -> None:
    """Put a node that is not a layer back in float, unless a path of quantized nodes leads from it to a layer."""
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
    """The skip input of a residual Add. If it is quantized, TensorRT and OpenVINO fuse the Add into the Conv."""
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
    """The inputs to quantize on a target that quantizes everything: all floats but parameters like a Clip's bounds."""
    if step.op in READS_SHAPE_ONLY or subgraphs(step.proto) or step.outputs[0] in network.flow.outputs:
        return []
    names = [name for position, name in enumerate(step.proto.input) if position not in _SETTINGS.get(step.op, ())]
    return [name for name in dict.fromkeys(names) if name in network.activations or network.is_float_constant(name)]
