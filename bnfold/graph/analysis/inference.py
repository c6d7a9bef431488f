"""Runs onnx's shape inference on a copy of a model without its weights.

The copy gives each dynamic input dimension a unique name, since runtimes don't check that equal names have equal sizes.
"""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import prod

from bnfold.graph.index import Graph, Index
from bnfold.graph.onnx_extension import onnx_extension
from bnfold.graph.proto import (
    GraphProto,
    ModelProto,
    TensorProto,
    ValueInfoProto,
    nested_nodes,
    stored_tensors,
    subgraphs,
)
from bnfold.graph.signature import Shape, declared

# For each graph's name, the element type and shape of each of its tensors.
Tables = dict[str, dict[str, tuple[int, Shape | None]]]

# Inference reads the values of shapes, axes and pads, which never have more elements than this.
_LARGEST_READ = 64
# Data propagation is skipped in a model that has a longer vector than this.
_LONGEST_FOLLOWED = 1 << 20
# In these opsets, inference learns nothing from a Reshape to a computed shape, not even the rank. Opset 14's Reshape
# computes the same values, so the copy calls that one instead, through a function in a separate domain.
_OPSETS_WITH_OLD_RESHAPE = range(5, 14)
_NEWER_RESHAPE = "bnfold.opset14"


def free_dimensions(graph: GraphProto) -> int:
    """The number of distinct dynamic dimensions among a graph's inputs. An input of unknown rank counts as one."""
    unnamed = 0
    names: set[str] = set()
    for value in graph.input:
        _, shape = declared(value)
        if shape is None:
            unnamed += 1
        else:
            unnamed += shape.count(None)
            names.update(size for size in shape if isinstance(size, str))
    return unnamed + len(names)


def trusted(value: ValueInfoProto, free: int) -> tuple[int, Shape | None]:
    """A tensor's declared type and shape, with its sizes made unknown if they may be out of date.

    Users often make an input dynamic by hand, which leaves the fixed sizes from the export in all other shapes. So a
    shape's sizes are trusted only if it has at least as many dynamic dimensions as the model's inputs, which is `free`.
    """
    elem_type, shape = declared(value)
    is_stale = shape is not None and sum(not isinstance(size, int) for size in shape) < free
    return elem_type, (None,) * len(shape) if shape and is_stale else shape


def weightless_copy(index: Index, is_constant_initializer: Callable[[Graph, str], bool]) -> ModelProto:
    """A copy of the unedited model for shape inference: sorted, with functions inlined and no large tensor data.

    Each graph is named by its position in `index.graphs`.
    """
    numbers = {graph: str(number) for number, graph in enumerate(index.graphs)}
    symbols = (f"dim{number}" for number in count())
    free = free_dimensions(index.root.proto)

    def copy(graph: Graph, target: GraphProto) -> None:
        source = graph.proto
        target.Clear()
        target.name = numbers[graph]
        target.input.extend(source.input)
        target.output.extend(source.output)
        target.value_info.extend(source.value_info)
        target.initializer.extend(
            tensor for tensor in source.initializer if is_constant_initializer(graph, tensor.name)
        )
        # No runtime checks that two dimensions with the same name are equal. So each dynamic input dimension gets a
        # name of its own, and only the equalities that inference derives remain.
        for dim in (dim for value in target.input for dim in value.type.tensor_type.shape.dim if dim.dim_value <= 0):
            dim.Clear()
            dim.dim_param = next(symbols)
        for value in (*target.output, *target.value_info):
            for dim, size in zip(value.type.tensor_type.shape.dim, trusted(value, free)[1] or (), strict=False):
                if not isinstance(size, int):
                    dim.Clear()
        for node in graph.original_nodes:
            target.node.append(node.proto)
            if node.op == "Reshape" and index.opset in _OPSETS_WITH_OLD_RESHAPE:
                target.node[-1].domain = _NEWER_RESHAPE
            if node.subgraphs:
                for inner, inner_target in zip(node.subgraphs, subgraphs(target.node[-1]), strict=True):
                    copy(inner, inner_target)

    original = index.model.proto
    model = ModelProto(ir_version=max(4, original.ir_version), opset_import=original.opset_import)
    model.functions.extend(index.functions.never_expanded())
    _define_newer_reshape(model)
    copy(index.root, model.graph)
    for tensor in stored_tensors(model):
        if prod(tensor.dims) > _LARGEST_READ:
            bare = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            tensor.CopyFrom(bare)
            tensor.data_location = TensorProto.EXTERNAL
        elif tensor.HasField("raw_data"):
            tensor.raw_data = b"".join(chunk.tobytes() for chunk in index.model.payload(tensor.raw_data).chunks())
            tensor.ClearField("data_location")
    imported = {opset.domain for opset in model.opset_import}
    for opset in (opset for function in original.functions for opset in function.opset_import):
        if opset.domain not in imported:
            imported.add(opset.domain)
            model.opset_import.append(opset)
    return model


def _define_newer_reshape(model: ModelProto) -> None:
    model.opset_import.add(domain=_NEWER_RESHAPE, version=1)
    function = model.functions.add(domain=_NEWER_RESHAPE, name="Reshape", input=["data", "shape"], output=["reshaped"])
    function.opset_import.add(version=_OPSETS_WITH_OLD_RESHAPE.stop)
    function.node.add(op_type="Reshape", input=function.input, output=function.output)


def infer(model: ModelProto) -> Tables:
    """Run shape inference, and return the type and shape of each tensor.

    A failure is not an error: less is known then, and fewer folds apply.
    """
    onnx = onnx_extension()
    encoded = model.SerializeToString()
    errors = onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError, MemoryError
    found: Tables = {}
    # Data propagation finds more shapes, but takes memory for each element of every vector.
    for follow_values in (False, True):
        shapes = (shape for table in found.values() for _, shape in table.values() if shape and len(shape) == 1)
        if any(isinstance(length, int) and length > _LONGEST_FOLLOWED for (length,) in shapes):
            break
        with suppress(*errors):
            check_type = strict_mode = False
            inferred = onnx.shape_inference.infer_shapes(encoded, check_type, strict_mode, follow_values)
            found = _tables(ModelProto.FromString(inferred))
    return found or _tables(model)


def _tables(model: ModelProto) -> Tables:
    graphs = [model.graph, *(graph for node in nested_nodes(model.graph) for graph in subgraphs(node))]
    return {
        graph.name: {value.name: declared(value) for value in (*graph.value_info, *graph.output, *graph.input)}
        for graph in graphs
    }
