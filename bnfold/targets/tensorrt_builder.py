"""Builds an engine with NVIDIA's parser and builder from TensorRT-RTX, which need no GPU. The engine is not run."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import tensorrt_rtx_bindings as trt

from bnfold.graph.analysis.dataflow import Dataflow, Step
from bnfold.graph.analysis.facts import ModelFacts
from bnfold.graph.dtypes import type_name
from bnfold.graph.io.write import saved
from bnfold.graph.model import Model
from bnfold.graph.proto import STANDARD_DOMAINS, NodeProto, attribute, text
from bnfold.paths import temporary_folder
from bnfold.runtime.engine import Values
from bnfold.runtime.sessions import DoesNotRunError

# TensorRT has these operators. TensorRT-RTX lacks them, or needs a GPU to parse them.
_ONLY_IN_TENSORRT = {"DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign"}
# An operator of any other domain is a plugin, which the user loads.
_KNOWN_DOMAINS = (*STANDARD_DOMAINS, "ai.onnx.ml", "com.microsoft", "trt")
# Each node is renamed to #position#, so that it can be recognized inside NVIDIA's error messages.
_NODE_NAME = re.compile(r"#(\d+)#\w*")


def unbuildable_steps(flow: Dataflow) -> list[Step]:
    """The nodes that TensorRT-RTX's builder can't check, although TensorRT itself may accept them."""

    def is_unbuildable(node: NodeProto) -> bool:
        is_plugin = node.domain not in _KNOWN_DOMAINS and flow.callee(node) is None
        reduces = node.op_type == "ScatterElements" and attribute(node, "reduction", "none") != "none"
        return is_plugin or reduces or node.op_type in _ONLY_IN_TENSORRT

    return [step for step in flow.steps if any(map(is_unbuildable, flow.nodes_within([step.proto])))]


def build(model: Model, feeds: Values) -> None:
    """Build an engine for the shapes of `feeds`, leaving out the unbuildable steps. Raises DoesNotRunError."""
    part = _buildable_part(model)
    log = _log()
    steps = [Step(node, position) for position, node in enumerate(part.proto.graph.node)]
    if not steps:
        return
    numbered = part.editable_copy()
    for position, node in enumerate(numbered.proto.graph.node):
        node.name = f"#{position}#"
    log.errors.clear()
    builder = trt.Builder(log)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, log)
    with temporary_folder() as folder:
        if not parser.parse_from_file(str(saved(numbered, folder / "model.onnx").path)):
            errors = [
                f"{error.node_name()} {error.desc()}" for error in map(parser.get_error, range(parser.num_errors))
            ]
            raise DoesNotRunError(_refusal("parser", [*errors, *log.errors], part, steps))
        config.add_optimization_profile(_profile(builder, network, feeds))
        if builder.build_serialized_network(network, config) is None:
            raise DoesNotRunError(_refusal("builder", log.errors, part, steps))


class _Log(trt.ILogger):  # type: ignore[misc]
    """A TensorRT logger that collects error messages."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        # Without a GPU, TensorRT reports the missing driver as an error, but still builds.
        if severity <= trt.ILogger.ERROR and "Cuda Runtime" not in message.partition("\n")[0]:
            self.errors.append(message)


@cache
def _log() -> _Log:
    """The one logger of this process. TensorRT keeps using the first logger that it is given."""
    return _Log()


def _buildable_part(model: Model) -> Model:
    """The model without its unbuildable steps and all that depends on them. Their inputs become outputs."""
    flow = Dataflow.of(model)
    dropped = {name for step in unbuildable_steps(flow) for name in step.outputs}
    if not dropped:
        return model
    ends: dict[str, None] = {}
    for step in flow.steps:
        if not dropped.isdisjoint((*step.reads, *step.outputs)):
            dropped.update(step.outputs)
            ends |= dict.fromkeys(name for name in step.reads if name in flow.producers and name not in dropped)
    part, facts = model.editable_copy(), ModelFacts(model)
    graph, source = part.proto.graph, model.proto.graph
    del graph.node[:], graph.output[:]
    graph.output.extend(value for value in source.output if value.name not in dropped)
    for name in ends:
        if name not in flow.outputs and (elem_type := facts.type_and_shape(flow, name)[0]):
            graph.output.add(name=name).type.tensor_type.elem_type = elem_type
    if graph.output:
        graph.node.extend(node for node in source.node if dropped.isdisjoint(node.output))
    return part


def _profile(builder: Any, network: Any, feeds: Values) -> Any:
    """An optimization profile that fixes each dynamic input to its shape in `feeds`."""
    profile = builder.create_optimization_profile()
    for given in map(network.get_input, range(network.num_inputs)):
        values = feeds[given.name]
        if given.is_shape_tensor:
            profile.set_shape_input(given.name, *[values.ravel().tolist()] * 3)
        if -1 in given.shape:
            profile.set_shape(given.name, *[values.shape] * 3)
    return profile


def _refusal(tool: str, errors: Sequence[str], model: Model, steps: Sequence[Step]) -> str:
    """A message that names the node that NVIDIA's parser or builder rejected, and gives the first error's reason."""
    first = errors[0] if errors else "it gives no reason"
    for tensor in model.proto.graph.initializer:
        if first.endswith(f"Failed to import initializer: {text(tensor.name)}"):
            reader = next((f"{step}, which reads " for step in steps if tensor.name in step.reads), "")
            return f"its {tool} refuses {reader}the {type_name(tensor.data_type)} tensor `{text(tensor.name)}`"
    named = [steps[int(found[1])] for error in errors if (found := _NODE_NAME.search(error))]
    return f"its {tool} refuses {named[0] if named else 'it'}: {_reason(first)}"


def _reason(error: str) -> str:
    """Extract the reason from an NVIDIA error, dropping assertions, error codes and source locations."""
    if found := re.search(r"Error Code \d+: [\w ]+ \((.*?)(?: In \w+ at /|\)$)", error, re.MULTILINE):
        error = found[1]
    error = re.sub(r"^.*Assertion failed: .*?: (?=[A-Z])|^(Assertion |.*CHECK\().*? failed\. ", "", error.strip())
    error = " ".join(re.sub(rf"(I\w+Layer )?{_NODE_NAME.pattern}:?", "", error).split()).rstrip(".")
    return "it has no such operator" if error == "false" or "Plugin not found" in error else error
