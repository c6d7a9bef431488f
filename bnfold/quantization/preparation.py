"""Makes the float models that are worth quantizing: the fused one and, if it differs, the equalized one."""

import glob
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import onnx

from bnfold.analysis.constants import Constants
from bnfold.analysis.dataflow import Dataflow, Step
from bnfold.errors import InputError
from bnfold.folding.standardization import is_uneven_standardization
from bnfold.fusion.driver import fold_model
from bnfold.model.graph import Index
from bnfold.model.io.read import load
from bnfold.model.proto import GraphProto, ModelProto, label, standard_opset
from bnfold.model.signature import fed_inputs
from bnfold.model.stored import Model
from bnfold.model.tensors import Tensor
from bnfold.options import FoldOptions, QuantizeOptions
from bnfold.quantization.spelling import respell_activations
from bnfold.rewriting.chains import find_chains
from bnfold.rewriting.view import View
from bnfold.runtime.sessions import brief
from bnfold.wording import counted, listed

# A scale for each channel needs the first, and 16-bit integers the second.
_INT8_OPSET, _INT16_OPSET = 13, 21
# The oldest IR version that has each of those opsets.
_IR_VERSIONS = {_INT8_OPSET: 7, _INT16_OPSET: 10}
_STANDARDIZES = "it standardizes features of very different sizes, which one int8 scale can't hold"


@dataclass
class Prepared:
    """A float model in the form that onnxruntime's quantizer needs."""

    proto: ModelProto
    is_equalized: bool
    # What was done to it, in words.
    steps: list[str]
    # The nodes to leave unquantized, each with the reason.
    float_nodes: dict[str, str]
    warnings: list[str]

    @cached_property
    def flow(self) -> Dataflow:
        return Dataflow.of(load(self.proto))


def prepared_models(original: Model, options: QuantizeOptions) -> Iterator[Prepared]:
    opset = _INT16_OPSET if options.fallback == "int16" and options.min_snr is not None else _INT8_OPSET
    start, steps = original.filled(original.proto), []
    if (old := standard_opset(start)) < opset:
        start = _with_opset(start, opset)
        steps.append(f"raised the opset from {old} to {opset}, which the quantizer needs")
    model = load(start)
    if count := respell_activations(model):
        steps.append(f"gave {counted(count, 'activation')} the standard operators")
    view = View(Index(model, freeze_initializers=True), ())
    standardizing = [
        node.label
        for chain in find_chains(view).values()
        if is_uneven_standardization(view, chain)
        for node in chain.nodes
    ]
    start = model.filled(model.proto)
    for equalize in (False, True):
        folding = FoldOptions(freeze_initializers=True, equalize=equalize, exclude=[*map(glob.escape, standardizing)])
        result, done = fold_model(model := load(start), folding).result, list(steps)
        if folds := sum(each.is_normalization for each in result.folded):
            done.append(f"folded {folds} of {counted(result.before.normalizations, 'normalization')}")
        if result.equalization:
            if not result.equalization.layers:
                return
            done.append(f"equalized {counted(result.equalization.layers, 'layer')}")
        proto = _with_plain_weights(model)
        kept, unmatched = _matching(proto, options.keep_float)
        warnings = [f"--keep-float {listed(map(repr, unmatched))} matches no node of the fused model"]
        yield Prepared(
            proto, equalize, done, dict.fromkeys(standardizing, _STANDARDIZES) | kept, warnings if unmatched else []
        )


def _with_opset(proto: ModelProto, opset: int) -> ModelProto:
    """The converter loses functions and metadata, so it gets none of the first and gives only the graph's body."""
    model = load(proto)
    index = Index(model)
    index.inline_every_call()
    index.commit()
    result = _with_plain_weights(model)
    try:
        converted = onnx.version_converter.convert_version(result, opset)
    except Exception as error:  # the converter's errors have no common base
        cause = f"the quantizer needs opset {opset}, and onnx can't convert the model from {standard_opset(proto)}"
        raise InputError(f"{cause} ({brief(error)}); export it again with opset {opset} or later") from None
    del result.opset_import[:], result.graph.node[:], result.graph.initializer[:]
    result.opset_import.extend(converted.opset_import)
    result.graph.node.extend(converted.graph.node)
    result.graph.initializer.extend(converted.graph.initializer)
    result.ir_version = max(result.ir_version, _IR_VERSIONS[opset])
    return result


def _with_plain_weights(model: Model) -> ModelProto:
    """The quantizer takes only initializers for weights, and knows nodes by their names."""
    index, flow = Index(model, freeze_initializers=True), Dataflow.of(model)
    constants, proto = Constants(index), ModelProto()
    proto.CopyFrom(model.proto)
    proto.ir_version, graph = max(proto.ir_version, 4), proto.graph
    for field in (graph.node, graph.initializer, graph.input):
        del field[:]
    graph.input.extend(fed_inputs(model.proto))
    others = []
    for name in dict.fromkeys((*(name for step in flow.steps for name in step.reads), *flow.outputs)):
        if name in flow.static and isinstance(tensor := constants.get(index.root, name), Tensor):
            model.store(tensor, graph.initializer.add(name=name))
        elif flow.is_constant(name):
            others.append(name)
    static, stored = flow.constants_of(others)
    computed = {each.name for each in graph.initializer}
    for name in (name for name in stored if name in flow.stored):
        graph.initializer.append(flow.stored[name])
        graph.initializer[-1].name = name
    steps = [step for step in (*static, *flow.steps) if computed.isdisjoint(step.outputs)]
    graph.node.extend(step.proto for step in steps)
    _flatten_biases(graph, steps)
    names = {node.name for node in graph.node}
    for node in graph.node:
        node.name = node.name or (index.unique(node.output[0]) if label(node) in names else label(node))
    return model.filled(proto)


def _flatten_biases(graph: GraphProto, steps: Sequence[Step]) -> None:
    """Some exporters give a Gemm a bias of one row. Only with a vector does it get a scale for each channel."""
    not_biases = {name for step in steps for name in (step.proto.input[:2] if step.op == "Gemm" else step.reads)}
    not_biases.update(value.name for value in graph.output)
    for tensor in graph.initializer:
        if len(tensor.dims) == 2 and tensor.dims[0] == 1 and tensor.name not in not_biases:
            del tensor.dims[0]


def _matching(proto: ModelProto, globs: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    found = {
        each: [node.name for node in proto.graph.node if fnmatchcase(node.name, each) or node.name == each]
        for each in globs
    }
    kept = {name: "it matches --keep-float" for names in found.values() for name in names}
    return kept, [each for each, names in found.items() if not names]
