"""Makes the float model that is quantized: in float32, in canonical forms, and with its normalizations folded."""

from collections.abc import Iterator

from bnfold.errors import InputError
from bnfold.fusion.driver import apply_passes, fold_model
from bnfold.fusion.options import FoldOptions, Leftover
from bnfold.graph.analysis.operators import LAYERS, LINEAR, RECURRENT
from bnfold.graph.analysis.qdq import quantized_nodes
from bnfold.graph.dtypes import FLOAT, FLOAT16
from bnfold.graph.index import Index
from bnfold.graph.io.read import load
from bnfold.graph.model import Model
from bnfold.graph.order import in_order
from bnfold.graph.precision import Precision, float_types
from bnfold.graph.proto import (
    ModelProto,
    NodeProto,
    all_nodes,
    label,
    set_attribute,
    standard_opset,
    with_inputs_renamed,
)
from bnfold.graph.signature import fed_inputs
from bnfold.quantization.npu.rewrites import GELUS, LEFT_CONSTANTS, ONE_TAP_CONVS
from bnfold.quantization.options import QuantizeOptions
from bnfold.quantization.preparation.canonical_forms import (
    CLAMPS,
    GEMMS,
    HARD_SWISH_NODES,
    HARD_SWISHES,
    MEANS,
    OLD_RESIZES,
    PADDED_CONVS,
    PADS,
    WEIGHTS,
)
from bnfold.quantization.preparation.dense_layers import EINSUMS, LEADING_ONES, TRANSPOSED_TABLES
from bnfold.runtime.sessions import brief
from bnfold.wording import counted

# Per-channel scales need opset 13, and 16-bit integers need opset 21.
_INT8_OPSET, _INT16_OPSET = 13, 21
# The oldest IR version that has each of those opsets.
_IR_VERSIONS = {_INT8_OPSET: 7, 19: 9, _INT16_OPSET: 10}
_FIRST_RESIZE_WITH_MODES = 11
_LARGEST_BYTES = 1 << 30


def require_quantizable(model: Model) -> None:
    """Raise InputError if a model is already quantized, has fused operators, has no float layer, or is too large."""
    nodes = list(all_nodes(model.proto))
    for node in quantized_nodes(nodes):
        cause = f"the model is quantized already: it has the {node.op_type} `{label(node)}`"
        raise InputError(f"{cause}; name its float original, or measure it with `bnfold compare`")
    for node in (node for node in nodes if node.op_type in LAYERS - LINEAR):
        cause = f"the {node.op_type} `{label(node)}` has no int8 form"
        raise InputError(
            f"{cause}; name the model as it was before `fuse --target onnxruntime` or onnxruntime's optimizer"
        )
    if float_types(model.proto).isdisjoint((FLOAT, FLOAT16)) or not any(
        node.op_type in LINEAR | RECURRENT | {"Einsum"} for node in nodes
    ):
        raise no_layers_error()
    if model.file_bytes > _LARGEST_BYTES:
        cause = "the model is over 1 GiB, and quantizing holds it in memory several times"
        raise InputError(f"{cause}; run `bnfold fuse`, and then onnxruntime's quantize_static")


def no_layers_error() -> InputError:
    return InputError(
        "the model has no Conv, Gemm or MatMul with stored float weights to quantize; export it in float32"
    )


def prepared(original: Model, options: QuantizeOptions) -> tuple[Model, list[str]]:
    """Rewrite a model into the float model that is quantized. Returns it, and a description of each change."""
    model = original.editable_copy()
    done = []
    Index(model).inline_every_call()
    _freeze_initializers(model.proto)
    if FLOAT16 in float_types(model.proto):
        model = load(_in_float32(model))
        done.append("converted float16 to float32, except for the inputs and outputs")
    opset = max(_INT16_OPSET if options.may_use_int16 else _INT8_OPSET, options.rules.least_opset)
    if (old := standard_opset(model.proto)) < opset:
        model = load(with_opset(model, opset))
        apply_passes(model, [OLD_RESIZES] if old < _FIRST_RESIZE_WITH_MODES else [])
        done.append(f"raised the opset from {old} to {opset}, which the quantized operators need")
    if count := apply_passes(model, [CLAMPS, HARD_SWISHES, *([GELUS] if "Gelu" in options.rewrites else [])]):
        done.append(f"rewrote {counted(count, 'activation')} with standard operators")
    if count := apply_passes(model, [EINSUMS, LEADING_ONES]):
        done.append(f"rewrote {counted(count, 'dense layer')} as a MatMul with a matrix of weights")
    if options.rules.runs_float_nodes and (count := apply_passes(model, [TRANSPOSED_TABLES])):
        done.append(f"made {counted(count, 'MatMul')} a Gemm that shares its weights with an embedding")
    leftover: Leftover = "conv" if "normalizations as Convs" in options.rewrites else "keep"
    result = fold_model(model, FoldOptions(leftover=leftover)).result
    if folds := sum(fold.is_normalization for fold in result.folded):
        done.append(f"folded {folds} of {counted(result.before.normalizations, 'normalization')}")
    elif result.folded:
        done.append(f"folded {counted(len(result.folded), 'scale or shift')} into the weights")
    if "constants on the right" in options.rewrites and (count := apply_passes(model, [LEFT_CONSTANTS])):
        done.append(f"moved the constant of {counted(count, 'matrix product')} to the right, for the NPU's compiler")
    if options.rules.quantizes == "between layers" and (count := apply_passes(model, [HARD_SWISH_NODES])):
        done.append(f"split {counted(count, 'HardSwish node')} into a HardSigmoid and a Mul, which can run on integers")
    if count := apply_passes(model, [GEMMS]):
        done.append(f"gave {counted(count, 'Gemm')} plain weights and a vector as its bias")
    if count := apply_passes(model, [PADS]):
        done.append(f"gave {counted(count, 'Pad')} an amount for every axis")
    if count := apply_passes(model, [PADDED_CONVS]):
        done.append(f"gave {counted(count, 'Conv')} the padding of the Pad before it")
    if "wider kernels" in options.rewrites and (count := apply_passes(model, [ONE_TAP_CONVS])):
        done.append(f"padded the 1 x 1 kernel of {counted(count, 'depthwise Conv')} with zeros, for the NPU's compiler")
    if count := apply_passes(model, [MEANS]):
        done.append(f"made {counted(count, 'ReduceMean')} over the pixels a GlobalAveragePool")
    apply_passes(model, [WEIGHTS])
    nodes = in_order(model.proto.graph.node)
    del model.proto.graph.node[:]
    model.proto.graph.node.extend(nodes)
    return model, done


def _freeze_initializers(proto: ModelProto) -> None:
    """Remove initializers from the graph's inputs, so that they are constants and can't be overridden."""
    inputs = fed_inputs(proto)
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 4)


def _in_float32(model: Model) -> ModelProto:
    """Convert a float16 model to float32, which integer kernels need. Casts keep its inputs and outputs float16."""
    proto = model.filled(model.proto)
    Precision(frozenset({FLOAT16})).rewrite(proto)
    graph, source = proto.graph, model.proto.graph
    inputs, outputs = (
        {value.name: f"{value.name}_float32" for value in values if value.type.tensor_type.elem_type == FLOAT16}
        for values in (source.input, source.output)
    )

    def casts(names: dict[str, str], to: int) -> Iterator[NodeProto]:
        for old, new in names.items():
            set_attribute(cast := NodeProto(op_type="Cast", input=[old], output=[new]), "to", to)
            yield cast

    nodes = [with_inputs_renamed(node, inputs | outputs) for node in graph.node]
    for node in nodes:
        node.output[:] = [outputs.get(name, name) for name in node.output]
    inner = [value for value in graph.value_info if value.name not in inputs | outputs]
    input_casts = list(casts(inputs, FLOAT))
    output_casts = list(casts({new: old for old, new in outputs.items() if old not in inputs}, FLOAT16))
    del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:]
    graph.node.extend([*input_casts, *nodes, *output_casts])
    graph.input.extend(source.input)
    graph.output.extend(source.output)
    graph.value_info.extend(inner)
    return proto


def with_opset(model: Model, opset: int) -> ModelProto:
    """Convert a model's proto to an opset, in place. onnx's converter loses metadata, so only its graph is used."""
    from onnx import version_converter

    proto = model.proto
    try:
        converted = version_converter.convert_version(model.filled(proto), opset)
    except Exception as error:  # the converter's errors have no common base
        cause = f"int8 needs opset {opset}, and onnx can't convert the model from {standard_opset(proto)}"
        raise InputError(f"{cause} ({brief(error)}); export it again with opset {opset} or later") from None
    del proto.opset_import[:], proto.graph.node[:], proto.graph.initializer[:]
    proto.opset_import.extend(converted.opset_import)
    proto.graph.node.extend(converted.graph.node)
    proto.graph.initializer.extend(converted.graph.initializer)
    proto.ir_version = max(proto.ir_version, _IR_VERSIONS[opset])
    return proto
