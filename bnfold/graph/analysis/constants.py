"""Evaluates the tensors that a graph computes from constants, on demand and within size limits.

The graph itself is never changed.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from bnfold.graph.analysis.shapes import Shapes
from bnfold.graph.dtypes import FLOAT, FLOATS, READABLE, Array, elem_type_of, numpy_type
from bnfold.graph.index import Graph, Index, Node
from bnfold.graph.proto import TensorProto
from bnfold.graph.tensors import InMemory, Recomputed, Tensor

# The most elements that the inputs of one evaluated node may have in all.
MAX_RESULT = 1 << 26
# The most elements in a result that is larger than its inputs, as that of an Expand is.
MAX_GENERATED = 1 << 22
# A larger result is not cached, but recomputed on each use, through no more than this many nodes.
_MAX_KEPT_BYTES = 1 << 16
_MAX_RECOMPUTED_STEPS = 16


class Variable(NamedTuple):
    """The result for a tensor that is not constant. `cause` says why, and `name` is the tensor responsible."""

    cause: Literal["computed", "overridable", "too-large", "quantized", "unreadable"]
    name: str


class _TooLargeError(Exception):
    pass


class Constants:
    """Finds out which tensors of a model are constant, and their values."""

    def __init__(self, index: Index) -> None:
        self._model = index.model
        self._known: dict[tuple[Graph, str], Tensor | Variable] = {}
        self._steps: dict[Tensor, int] = {}
        self.shapes = Shapes(index, self._is_constant_initializer)

    def get(self, graph: Graph, name: str) -> Tensor | Variable:
        """The value of a tensor if it is constant, or else the reason why it is not."""
        wanted = (graph.scope(name), name)
        if name in wanted[0].producers and wanted in self._known:
            return self._known[wanted]
        pending = [wanted]
        while pending:
            key = pending[-1]
            graph, name = key
            node = graph.producers.get(name)
            if node is None:
                # Not cached: a stored tensor is cheap to read, and a replaced one must be freed.
                return self._stored(graph, name)
            if key not in self._known:
                needed = [(graph.scope(read), read) for read in self._value_inputs(node)]
                computed = [(scope, read) for scope, read in needed if read in scope.producers]
                if missing := [key for key in computed if key not in self._known]:
                    pending += missing
                    continue
                self._known[key] = self._computed(node, name)
            pending.pop()
        return self._known[wanted]

    def _is_constant_initializer(self, graph: Graph, name: str) -> bool:
        return not graph.is_overridable(name) and name not in graph.trained

    def _stored(self, graph: Graph, name: str) -> Tensor | Variable:
        """The value of a tensor that no node produces."""
        if name in graph.added:
            return graph.added[name]
        if name not in graph.initializers:
            return Variable("unreadable" if name in graph.sparse else "computed", name)
        if not self._is_constant_initializer(graph, name):
            return Variable("computed" if graph.owner or name in graph.trained else "overridable", name)
        return self._model.tensor(graph.initializers[name]) or Variable("unreadable", name)

    def _value_inputs(self, node: Node) -> list[str]:
        """The inputs that must be constant for the node to be evaluated. Empty for an unsupported operator."""
        if node.op not in _OPERATORS and node.op not in ("CastLike", "Shape"):
            return []
        return [name for name in node.inputs[: 1 if node.op == "CastLike" else None] if name]

    def _computed(self, node: Node, name: str) -> Tensor | Variable:
        """The value of a node's output, or why it is not constant. The node's inputs must be evaluated first."""
        if node.op == "Constant":
            return self._literal(node) or Variable("unreadable", name)
        names = self._value_inputs(node)
        if not names or name != node.output:
            return Variable("quantized" if node.op == "DequantizeLinear" else "computed", name)
        found = {name: self.get(node.graph, name) for name in names}
        if variables := [value for value in found.values() if isinstance(value, Variable)]:
            return min(variables, key=lambda variable: variable.cause != "computed")
        inputs = [value if isinstance(value, Tensor) else None for value in map(found.get, node.inputs)]
        if node.op == "Identity" and inputs[0]:
            return inputs[0]
        if node.op == "Shape" and inputs[0]:
            dims = inputs[0].shape[node.attribute("start", 0) : node.attribute("end")]
            return InMemory(np.array(dims, np.int64), TensorProto.INT64)
        try:
            return self._evaluated(node, inputs[:1] if node.op == "CastLike" else inputs)
        except _TooLargeError:
            return Variable("too-large", name)
        except (ValueError, TypeError, IndexError, KeyError, AttributeError, OverflowError):
            return Variable("unreadable", name)  # a malformed node: the runtime will say so

    def _literal(self, node: Node) -> Tensor | None:
        """The value of a Constant node, or None if its form or type is not supported."""
        if (tensor := node.attribute("value")) is not None:
            return self._model.tensor(tensor)
        for kind, elem_type in (("float", FLOAT), ("int", TensorProto.INT64)):
            for name in (f"value_{kind}", f"value_{kind}s"):
                if (value := node.attribute(name)) is not None:
                    return InMemory(np.array(value, numpy_type(elem_type)), elem_type)
        return None

    def _evaluated(self, node: Node, inputs: list[Tensor | None]) -> Tensor:
        """Evaluate a node on constant inputs, or raise _TooLargeError."""
        given = [tensor for tensor in inputs if tensor]
        steps = 1 + sum(self._steps.get(tensor, 0) for tensor in given)
        if sum(tensor.size for tensor in given) > MAX_RESULT or steps > _MAX_RECOMPUTED_STEPS:
            raise _TooLargeError
        if node.op == "ConstantOfShape":
            fill = node.attribute("value")
            inputs = [self._model.tensor(fill) if fill else InMemory(np.zeros((), np.float32), FLOAT), *inputs]
        like = self.shapes.elem_type(node.graph, node.inputs[1]) if node.op == "CastLike" else None

        def compute() -> Array:
            arrays = [tensor.array() if tensor else None for tensor in inputs]
            return evaluate(node, arrays) if like is None else np.asarray(arrays[0]).astype(numpy_type(like))

        values = compute()
        _check_growth(values.shape, sum(tensor.size for tensor in given))
        if elem_type_of(values) not in READABLE:
            raise TypeError
        result = InMemory(values, elem_type_of(values), any(tensor.external for tensor in given))
        if values.nbytes <= _MAX_KEPT_BYTES:
            return InMemory(values.copy(), result.elem_type, result.external)
        recomputed = Recomputed(compute, result)
        self._steps[recomputed] = steps
        return recomputed


@np.errstate(all="ignore")
def evaluate(node: Node, inputs: Sequence[Array | None]) -> Array:
    """Run one node of a supported operator in NumPy."""
    return np.asarray(_OPERATORS[node.op](node, *inputs))


def slice_indices(start: int, end: int, step: int, length: int) -> range | None:
    """The indices that a Slice keeps on an axis of this length, or None where runtimes disagree.

    ONNX clamps the bounds of a negative step differently from Python.
    """
    if not step or (step < 0 and end >= 2**31 - 1):  # onnxruntime reads that end as "to the very start"
        return None
    start, end = (bound + length if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), length), min(max(end, 0), length), step)
    return range(min(max(start, 0), length - 1), min(max(end, -1), length - 1), step)


def _check_growth(shape: tuple[int, ...], input_elements: int) -> None:
    if prod(shape) > max(input_elements, MAX_GENERATED):
        raise _TooLargeError


def _elementwise(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(_: Node, *operands: Array) -> Array:
        _check_growth(
            np.broadcast_shapes(*(operand.shape for operand in operands)), sum(operand.size for operand in operands)
        )
        return np.asarray(reduce(function, operands)).astype(operands[0].dtype, copy=False)

    return apply


def _divide(left: Array, right: Array) -> Array:
    # ONNX rounds an integer quotient towards zero.
    return np.asarray((left - np.fmod(left, right)) // right if left.dtype.kind in "iu" else left / right)


def _expand(_: Node, values: Array, dims: Array) -> Array:
    _check_growth(tuple(dims.tolist()), values.size)
    return np.broadcast_to(values, np.broadcast_shapes(values.shape, tuple(dims.tolist())))


def _reshape(node: Node, values: Array, dims: Array) -> Array:
    copies = not node.attribute("allowzero")
    return values.reshape([values.shape[axis] if copies and not d else d for axis, d in enumerate(dims.tolist())])


def _axes(node: Node, axes: Array | None) -> tuple[int, ...] | None:
    listed = node.attribute("axes") if axes is None else axes.reshape(-1).tolist()
    return None if listed is None else tuple(listed)


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def apply(node: Node, values: Array, axes: Array | None = None) -> Array:
        if elem_type_of(values) not in FLOATS or node.attribute("noop_with_empty_axes"):
            raise TypeError
        keep = bool(node.attribute("keepdims", 1))
        return np.asarray(function(values.astype(np.float64), _axes(node, axes) or None, keepdims=keep), values.dtype)

    return apply


def _gather(node: Node, values: Array, indices: Array) -> Array:
    axis = node.attribute("axis", 0)
    _check_growth((indices.size, values.size // max(1, values.shape[axis])), values.size)
    return np.asarray(np.take(values, indices, axis))


def _slice(node: Node, values: Array, *bounds: Array | None) -> Array:
    listed = [None if bound is None else bound.tolist() for bound in bounds]
    given = listed or map(node.attribute, ("starts", "ends", "axes"))  # these are attributes before opset 10
    starts, ends, axes, steps = (*given, None, None)[:4]
    for position, (start, end) in enumerate(zip(starts or (), ends or (), strict=True)):
        axis = axes[position] if axes else position
        kept = slice_indices(start, end, steps[position] if steps else 1, values.shape[axis])
        if kept is None:
            raise ValueError
        values = values.take(np.arange(kept.start, kept.stop, kept.step), axis)
    return values


def _batch_norm(node: Node, x: Array, *parameters: Array) -> Array:
    gamma, beta, mean, var = (parameter.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)) for parameter in parameters)
    wide = x.astype(np.float64)
    if node.attribute("training_mode") or any(node.outputs[1:]):
        axes = (0, *range(2, x.ndim))
        mean = wide.mean(axes, keepdims=True)
        var = wide.var(axes, keepdims=True)
    if x.ndim < 2 or gamma.size != x.shape[1]:
        raise ValueError
    epsilon = float(node.attribute("epsilon", np.float32(1e-5)))
    return np.asarray((wide - mean) / np.sqrt(var + epsilon) * gamma + beta).astype(x.dtype)


def _tile(_: Node, values: Array, repeats: Array) -> Array:
    _check_growth((values.size, *repeats.tolist()), values.size)
    return np.tile(values, repeats)


_OPERATORS: dict[str, Callable[..., Array]] = {
    "Abs": lambda _, x: np.abs(x),
    "Add": _elementwise(np.add),
    "BatchNormalization": _batch_norm,
    "Cast": lambda node, x: x.astype(numpy_type(node.attribute("to"))),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attribute("axis")),
    "ConstantOfShape": lambda node, fill, dims: _expand(node, fill.reshape(()), dims),
    "Div": _elementwise(_divide),
    "Exp": lambda _, x: np.exp(x),
    "Expand": _expand,
    "Flatten": lambda node, x: x.reshape(prod(x.shape[: node.attribute("axis", 1)]), -1),
    "Gather": _gather,
    "Identity": lambda _, x: x,
    "Max": _elementwise(np.maximum),
    "Min": _elementwise(np.minimum),
    "Mul": _elementwise(np.multiply),
    "Neg": lambda _, x: -x,
    "Pow": _elementwise(np.power),
    "Reciprocal": lambda _, x: np.reciprocal(x),
    "ReduceL2": _reduction(lambda x, axes, keepdims: np.sqrt(np.square(x).sum(axes, keepdims=keepdims))),
    "ReduceMean": _reduction(np.mean),
    "ReduceSum": _reduction(np.sum),
    "Reshape": _reshape,
    "Slice": _slice,
    "Sqrt": lambda _, x: np.sqrt(x),
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _axes(node, axes)),
    "Sub": _elementwise(np.subtract),
    "Sum": _elementwise(np.add),
    "Tile": _tile,
    "Transpose": lambda node, x: np.transpose(x, node.attribute("perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _axes(node, axes) or ()),
}
